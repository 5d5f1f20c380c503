//! Runs a script under prompt scheduling, which has no oracle, and checks its promises instead.
//!
//! This file makes things happen. [`promises`] is told of them, and judges.

mod promises;

use std::cell::{Cell, RefCell, RefMut};
use std::rc::Rc;

use crate::dice::Dice;
use crate::kernel::{self, work};
use crate::*;
use promises::{Cause, Promises};

const ROLES: [Role; 5] = [Role::Client, Role::Client, Role::Upstream, Role::Pooled, Role::Session];
/// More than the library notes between two readings of the clock.
const CROWD: usize = 140;
/// Fewer than a datagram listener's buffer holds.
const DATAGRAMS: usize = 200;

struct Run {
    dice: Dice,
    /// How many of four armings go through stock's inline code.
    inline_share: usize,
    /// What handlers cost, in microseconds.
    costs: &'static [u64],
    timers: RefCell<Vec<Ev>>,
    crowd: Vec<Ev>,
    conns: RefCell<Vec<Conn>>,
    promises: RefCell<Promises>,
    operations: Cell<u64>,
}

/// Panics at the first broken promise. Returns the number of operations.
pub fn check(script: &[u8]) -> u64 {
    let dice = Dice::new(script);
    let form = dice.pick(&[Form::Patched, Form::Module]);
    let config = Config {
        form,
        tree: dice.one_in(6),
        ledger: dice.one_in(8) && form == Form::Patched,
        timer_resolution: dice.pick(&[0, 0, 0, 10]),
        epoll: !dice.one_in(4),
        wrapped: dice.one_in(2),
        epoll_events: 512,
        accept_mutex: dice.one_in(3),
        multi_accept: dice.one_in(2),
        connections: 64,
        now: dice.pick(&[5000, (1 << 32) - 200, (1 << 31) - 200]),
        ..Config::PROMPT
    };
    let _sim = Sim::start(config);
    let inline_share = if form == Form::Module { 4 } else { dice.below(3) };
    let run = Rc::new(Run {
        inline_share,
        costs: dice.pick(&[
            &[1, 5, 20, 200][..],
            &[1, 5, 5, 200, 200, 3000],
            &[1, 5, 200, 200, 3000, 40_000],
        ]),
        dice,
        timers: RefCell::default(),
        crowd: (0..CROWD).map(|_| Ev::new(|_| {}).in_function(2)).collect(),
        conns: RefCell::default(),
        promises: RefCell::new(Promises::new(inline_share != 0, !config.epoll)),
        operations: Cell::new(0),
    });
    run.cast();

    let driver = Ev::new(run.handler(|run, _| (0..run.dice.below(8)).for_each(|_| run.step(None))));
    while !run.dice.is_spent() {
        if run.dice.one_in(3) {
            run.post(driver, Posted::Now);
        }
        kernel::stop_after(run.dice.below(30) as u64);
        run.iterate();
    }
    kernel::stop_after(1_000_000);
    for _ in 0..100_000 {
        if run.promises().are_all_kept() {
            assert_eq!(find(), INFINITE);
            kernel::with(|kernel| kernel.before_poll = None);
            return run.operations.get();
        }
        run.iterate();
    }
    panic!("a timer, an input or a posted event was never delivered");
}

impl Run {
    fn promises(&self) -> RefMut<'_, Promises> {
        self.promises.borrow_mut()
    }

    fn cast(self: &Rc<Run>) {
        self.timers.replace((0..18).map(|n| self.new_timer(n % 3)).collect());
        for ev in &self.crowd {
            ev.on(self.handler(|_, _| {}));
        }
        for role in ROLES.into_iter().cycle().take(15) {
            let conn = Conn::open(role, self.handler(Run::act));
            self.promises().opened(conn, role);
            self.conns.borrow_mut().push(conn);
        }
        for port in Port::ALL {
            let handler = self.handler(move |run, ev| {
                if port == Port::Stream {
                    run.reopen(run.dice.pick(&run.conns.borrow()), Role::Client);
                }
                run.act(ev);
            });
            port.listen(move |_| handler(port.listener().read()));
        }
        let run = self.clone();
        let watch = Rc::new(move |timeout| run.promises().poll_begins(timeout));
        kernel::with(|kernel| kernel.before_poll = Some(watch));
    }

    fn new_timer(self: &Rc<Run>, kind: usize) -> Ev {
        Ev::new(self.handler(Run::act)).mark(kind)
    }

    fn iterate(&self) {
        iterate();
        kernel::with(|kernel| kernel.calls.clear());
        self.promises().iteration_ended(begins_to_exit());
    }

    fn handler(self: &Rc<Run>, act: impl Fn(&Rc<Run>, Ev) + 'static) -> impl Fn(Ev) + 'static {
        let run = self.clone();
        move |ev| {
            run.operations.set(run.operations.get() + 1);
            run.promises().handler_begins(ev);
            work(1);
            act(&run, ev);
            run.promises().handler_ended();
        }
    }

    /// What most handlers do.
    fn act(self: &Rc<Run>, ev: Ev) {
        let (dice, cause) = (&self.dice, self.promises().cause());
        let is_own = self.conns.borrow().contains(&Conn::of(ev));
        work(dice.pick(self.costs) * if dice.below(1024) == 1023 { 50 } else { 1 });
        match (dice.below(8), cause) {
            (1..=4, Cause::Timer { delay }) => self.arm(ev, delay),
            // A peer that trickles.
            (1..=4, _) if is_own => {
                let delay = self.promises().delay_of(ev);
                self.arm(ev, delay.unwrap_or(400));
            }
            (5, _) if is_own => self.post(ev, Posted::Next),
            (6, _) if is_own => {
                for _ in 0..dice.below(10) {
                    work(100);
                    if should_yield() {
                        self.post(ev, Posted::Next);
                        break;
                    }
                }
            }
            _ => {}
        }
        (0..dice.below(3)).for_each(|_| self.step(Some(ev)));
        work(dice.pick(self.costs) * u64::from(dice.one_in(4)));
    }

    fn step(self: &Rc<Run>, running: Option<Ev>) {
        self.operations.set(self.operations.get() + 1);
        let dice = &self.dice;
        let (conn, which) = (dice.pick(&self.conns.borrow()), dice.below(18));
        let timer = self.timers.borrow()[which];
        let ev = if dice.one_in(3) { dice.pick(&[conn.read(), conn.write()]) } else { timer };
        match dice.below(32) {
            1..=9 => {
                if ev == conn.write() && !ev.is_armed() {
                    ev.edit(|ev| ev.set_delayed(dice.one_in(2).into()));
                }
                self.arm(ev, dice.pick(&[0, 1, 2, 5, 20, 50, 400, 1500, 140_000]));
            }
            10 | 11 if ev.is_armed() => {
                self.promises().cancelled(ev);
                if dice.one_in(2) { ev.cancel() } else { ev.cancel_prebuilt() }
            }
            12..=20 => {
                let after = dice.below(30_000) as u64;
                self.promises().sent(conn, after);
                kernel::send(conn, after);
            }
            21 => self.reopen(conn, dice.pick(&ROLES)),
            22 | 23 => self.post(timer, dice.pick(&[Posted::Now, Posted::Now, Posted::Next])),
            24 if running != Some(timer) => {
                self.promises().withdrawn(timer);
                timer.withdraw();
                timer.free();
                self.timers.borrow_mut()[which] = self.new_timer(which % 3);
            }
            25 => kernel::arrive(Port::Stream, dice.below(10_000) as u64, 0),
            26 if kernel::with(|kernel| kernel.waiting[1].len()) < DATAGRAMS => {
                let after = dice.below(10_000) as u64;
                (0..dice.pick(&[1, 1, 1, 8]))
                    .for_each(|_| kernel::arrive(Port::Datagrams, after, 0));
            }
            27 if dice.one_in(8) => self.arm_many(),
            28 if dice.one_in(256) => {
                use_rbtree();
                self.promises().check_tree();
            }
            29 if dice.one_in(256) => {
                signal_quit();
                self.promises().told_to_quit();
            }
            30 if dice.one_in(4) => {
                kernel::with(|kernel| kernel.interrupt = Some(dice.below(60_000) as u64))
            }
            31 => _ = should_yield(),
            _ => {}
        }
    }

    /// More timers than read the clock, or more than the library notes, with work between them.
    fn arm_many(&self) {
        let (delay, micros) = (self.dice.pick(&[3, 30, 140_000]), self.dice.pick(&[0, 30, 300]));
        for &ev in &self.crowd[..self.dice.pick(&[12, CROWD])] {
            if ev.is_armed() {
                self.promises().cancelled(ev);
                ev.cancel();
            }
            self.arm_by(ev, delay, self.inline_share != 0);
            work(micros);
        }
    }

    fn arm(&self, ev: Ev, delay: usize) {
        self.arm_by(ev, delay, self.dice.below(4) < self.inline_share);
    }

    fn arm_by(&self, ev: Ev, delay: usize, is_inline: bool) {
        self.promises().arming(ev, delay, is_inline);
        _ = if is_inline { ev.arm_prebuilt(delay) } else { ev.arm(delay) };
    }

    fn post(&self, ev: Ev, posted: Posted) {
        self.promises().posting(ev, posted);
        ev.post(posted);
    }

    fn reopen(&self, conn: Conn, role: Role) {
        conn.close();
        conn.reopen(role);
        self.promises().opened(conn, role);
    }
}
