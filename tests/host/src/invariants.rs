//! Runs a script under prompt scheduling, which has no oracle, and checks its promises instead.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use ngx_evcore::exports::*;

use crate::dice::Dice;
use crate::kernel::{self, Call};
use crate::*;

const ROLES: [Role; 4] = [Role::Upstream, Role::Idle, Role::Busy, Role::Listener];

#[derive(Clone, Copy)]
struct Armed {
    ev: Ev,
    kind: usize,
    deadline: usize,
    zero_delay: bool,
}

struct Run {
    dice: Dice,
    config: Config,
    timers: RefCell<Vec<(Ev, usize)>>,
    conns: RefCell<Vec<(Conn, Role)>>,
    armed: RefCell<Vec<Armed>>,
    /// Input whose handler has not run yet: when it comes, in nginx's time, and where.
    unread: RefCell<Vec<(usize, Conn)>>,
    operations: Cell<u64>,
}

/// Panics at the first broken promise. Returns the number of operations.
pub fn check(script: &[u8]) -> u64 {
    let dice = Dice::new(script);
    let config = Config {
        tree: dice.one_in(4),
        timer_resolution: dice.pick(&[0, 0, 0, 10]),
        epoll: !dice.one_in(4),
        accept_mutex: dice.one_in(3),
        now: dice.pick(&[5000, usize::MAX - 200, isize::MAX as usize - 200]),
        ..Config::PROMPT
    };
    let _sim = Sim::start(config);
    let run = Rc::new(Run {
        dice,
        config,
        timers: RefCell::default(),
        conns: RefCell::default(),
        armed: RefCell::default(),
        unread: RefCell::default(),
        operations: Cell::new(0),
    });
    run.timers.replace((0..18).map(|n| (Ev::new(run.handler()).mark(n % 3), n % 3)).collect());
    run.conns.replace(
        (0..12).map(|n| (Conn::open(ROLES[n % 4], run.handler()), ROLES[n % 4])).collect(),
    );

    while !run.dice.is_spent() {
        (0..run.dice.below(8)).for_each(|_| run.step());
        kernel::stop_after(run.dice.below(30) as u64);
        run.iterate();
    }
    // Nothing is lost.
    kernel::stop_after(10_000);
    for _ in 0..10_000 {
        if run.armed.borrow().is_empty() && run.unread.borrow().is_empty() {
            assert_eq!(find(), INFINITE);
            return run.operations.get();
        }
        run.iterate();
    }
    panic!("a timer or an input was never delivered");
}

fn before(a: usize, b: usize) -> bool {
    (a.wrapping_sub(b) as isize) < 0
}

impl Run {
    fn handler(self: &Rc<Run>) -> impl Fn(Ev) + 'static {
        let run = self.clone();
        move |ev| {
            let locked = kernel::with(|kernel| kernel.locked);
            if ev.timed_out() {
                assert!(!locked, "a timer fired under the accept mutex");
                run.fired(ev);
            } else if !ev.get().data.is_null() {
                assert!(
                    ev.get().accept() == 0 || locked == run.config.accept_mutex,
                    "accepted outside the mutex"
                );
                run.read(Conn::of(ev));
            }
            kernel::work(run.dice.pick(&[0, 5, 200, 200, 3000, 40_000]));
            (0..run.dice.below(3)).for_each(|_| run.step());
        }
    }

    fn iterate(&self) {
        let deadlines: Vec<usize> =
            self.armed.borrow().iter().map(|armed| armed.deadline).collect();
        iterate();
        for call in kernel::with(|kernel| std::mem::take(&mut kernel.calls)) {
            let Call::Poll { timeout: timeout @ (-1 | 1..), at } = call else { continue };
            let coarse = self.config.timer_resolution != 0;
            let wake = at.wrapping_add(if coarse { 1 } else { timeout as u32 as usize });
            assert!(
                !deadlines.iter().any(|&deadline| before(deadline, wake)),
                "the poll slept past a deadline"
            );
        }
    }

    fn fired(&self, ev: Ev) {
        let armed = self.forget(ev).expect("a timer fired that was not armed");
        assert!(!before(kernel::now(), armed.deadline), "a timer fired early");
        if armed.zero_delay || armed.kind == NGX_EVCORE_TIMER_PACING {
            return;
        }
        for &(time, conn) in self.unread.borrow().iter() {
            let role = self.conns.borrow().iter().find(|entry| entry.0 == conn).unwrap().1;
            let could_answer = armed.kind == NGX_EVCORE_TIMER_TIMEOUT
                || matches!(role, Role::Upstream | Role::Busy);
            assert!(
                !could_answer || !before(time, armed.deadline),
                "a timer overtook input on {role:?}"
            );
        }
    }

    /// A handler reads all that has come.
    fn read(&self, conn: Conn) {
        let (micros, now) = (kernel::micros(), self.real_now());
        let to_come = kernel::with(|kernel| {
            kernel.inputs.retain(|input| input.1 != conn || input.0 > micros);
            kernel
                .inputs
                .iter()
                .filter(|input| input.1 == conn)
                .map(|input| input.0)
                .collect::<Vec<_>>()
        });
        let mut unread = self.unread.borrow_mut();
        unread.retain(|input| input.1 != conn);
        unread.extend(
            to_come.iter().map(|at| (now.wrapping_add((at / 1000 - micros / 1000) as usize), conn)),
        );
    }

    fn real_now(&self) -> usize {
        let start = if self.config.now < 1 << 40 { self.config.now } else { 1 << 20 };
        self.config.now.wrapping_add(kernel::micros() as usize / 1000 - start)
    }

    fn forget(&self, ev: Ev) -> Option<Armed> {
        let mut armed = self.armed.borrow_mut();
        armed.iter().position(|armed| armed.ev == ev).map(|index| armed.swap_remove(index))
    }

    fn step(self: &Rc<Run>) {
        self.operations.set(self.operations.get() + 1);
        let dice = &self.dice;
        let which = dice.below(self.conns.borrow().len());
        let conn = self.conns.borrow()[which].0;
        let (ev, kind) = if dice.one_in(3) {
            (conn.read(), NGX_EVCORE_TIMER_TIMEOUT)
        } else {
            dice.pick(&self.timers.borrow())
        };
        match dice.below(16) {
            1..=6 => self.arm(ev, kind, dice.pick(&[0, 1, 2, 5, 20, 50, 400])),
            7 if self.forget(ev).is_some() => ev.cancel(),
            8..=12 => {
                let after = dice.below(30_000) as u64;
                let msec = (kernel::micros() % 1000 + after) as usize / 1000;
                self.unread.borrow_mut().push((self.real_now().wrapping_add(msec), conn));
                kernel::send(conn, after);
            }
            13 => {
                self.forget(conn.read());
                self.unread.borrow_mut().retain(|input| input.1 != conn);
                conn.close();
                let role = dice.pick(&ROLES[..3]);
                self.conns.borrow_mut()[which] = (conn.reopen(role), role);
            }
            14 if ev.get().data.is_null() => _ = ev.post(dice.pick(&[Posted::Now, Posted::Next])),
            15 if dice.one_in(64) => {
                use_rbtree();
                assert_eq!(walk_tree().len(), self.armed.borrow().len());
            }
            15 if dice.one_in(4) => {
                kernel::with(|kernel| kernel.interrupt = Some(dice.below(60_000) as u64))
            }
            15 => _ = should_yield(),
            _ => {}
        }
    }

    fn arm(&self, ev: Ev, kind: usize, delay: usize) {
        let (old, prebuilt) = (self.forget(ev), self.dice.one_in(4));
        let full_length = kind == NGX_EVCORE_TIMER_TIMEOUT && !prebuilt;
        let lazy = old.filter(|old| {
            !full_length
                && (kernel::now().wrapping_add(delay).wrapping_sub(old.deadline) as isize).abs()
                    < 300
        });
        let deadline =
            if prebuilt { ev.arm_prebuilt(delay) } else { ev.arm(delay) }.get().timer.key;
        if full_length && delay > 0 && self.config.timer_resolution == 0 {
            assert!(
                before(self.real_now().wrapping_add(delay), deadline.wrapping_add(4)),
                "a timeout was cut short"
            );
        }
        self.armed.borrow_mut().push(lazy.unwrap_or(Armed {
            ev,
            kind,
            deadline,
            zero_delay: delay == 0,
        }));
    }
}
