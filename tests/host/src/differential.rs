//! Runs one script of operations on nginx's own C and on the library, and compares all that a
//! module could observe.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use ngx_evcore::exports::NGX_EVCORE_TIMER_PACING;

use crate::dice::Dice;
use crate::kernel::{self, Call};
use crate::*;

const TIMERS: usize = 40;
const ROLES: [Role; 4] = [Role::Upstream, Role::Pooled, Role::Client, Role::Listener];
/// Up to this far from the last expiry, the library must find the very deadline that stock does.
const EXACT: usize = 90_000;
/// The same where there are ticks, whose wheel is shorter.
const EXACT_WITH_TICKS: usize = 1000;

#[derive(Debug, PartialEq)]
enum Seen {
    /// An event's flags, `available` and key: as its handler began, or after an operation on it.
    Event {
        id: usize,
        ran: bool,
        flags: [u32; 7],
        available: i32,
        key: usize,
        now: usize,
    },
    /// A wait, which may be shorter than stock's unless it is within `exact`.
    Wait {
        msec: usize,
        exact: usize,
    },
    NoTimersLeft(isize),
    Tree(Vec<usize>),
    Kernel(Call),
}

struct Run {
    dice: Dice,
    config: Config,
    /// Whether the loop is run. Only stock scheduling promises stock's order there.
    with_loop: bool,
    /// Whether a quarter of the timers are marked as pacing.
    with_ticks: bool,
    /// The form under test, on stock's run too.
    form: Form,
    timers: RefCell<Vec<Ev>>,
    conns: RefCell<Vec<Conn>>,
    seen: RefCell<Vec<Seen>>,
    /// A deadline to aim at, so that equal ones are armed from different distances.
    target: Cell<usize>,
    expired_at: Cell<Option<usize>>,
    /// What `find` said before the iteration.
    wait: Cell<usize>,
    is_tree: Cell<bool>,
    depth: Cell<u32>,
    operations: Cell<u64>,
}

/// Panics at the first difference. Returns the number of operations on the library.
pub fn check(script: &[u8]) -> u64 {
    let (stock, _) = run(script, true);
    let (ours, operations) = run(script, false);
    for (index, pair) in stock.iter().zip(&ours).enumerate() {
        let agree = match pair {
            (&Seen::Wait { msec: theirs, exact }, &Seen::Wait { msec, .. })
                if theirs != INFINITE =>
            {
                msec == theirs || msec < theirs && theirs > exact
            }
            (theirs, ours) => theirs == ours,
        };
        assert!(agree, "observation {index}: stock {:?}, library {:?}", pair.0, pair.1);
    }
    assert_eq!(stock.len(), ours.len());
    operations
}

fn run(script: &[u8], stock: bool) -> (Vec<Seen>, u64) {
    let dice = Dice::new(script);
    let (form, prompt) = (dice.pick(&[Form::Patched, Form::Module]), dice.one_in(2));
    // A stand-in takes a key of 0 for no timer, so its clock must not wrap.
    let edges =
        if prompt { [10_000, 1 << 32, 1 << 31] } else { [5000, usize::MAX, usize::MAX / 2] };
    let config = Config {
        form: if stock { Form::Stock } else { form },
        prompt,
        ledger: dice.one_in(8) && form == Form::Patched,
        tree: dice.one_in(8),
        timer_resolution: dice.pick(&[0, 0, 0, 100]),
        epoll: !dice.one_in(4),
        wrapped: false,
        epoll_events: dice.pick(&[512, 3]),
        accept_mutex: dice.one_in(3),
        multi_accept: false,
        connections: 64,
        now: dice.pick(&edges) - dice.span() % 5000,
    };
    let _sim = Sim::start(config);
    let run = Rc::new(Run {
        with_ticks: dice.one_in(2) && prompt,
        form,
        dice,
        config,
        with_loop: !config.prompt,
        timers: RefCell::default(),
        conns: RefCell::default(),
        seen: RefCell::default(),
        target: Cell::new(config.now),
        expired_at: Cell::new(Some(config.now)),
        wait: Cell::new(0),
        is_tree: Cell::new(config.tree),
        depth: Cell::new(0),
        operations: Cell::new(0),
    });
    run.conns.replace((0..8).map(|n| Conn::open(ROLES[n % 4], run.handler())).collect());
    run.timers.replace((0..TIMERS).map(|_| run.new_timer()).collect());
    for port in Port::ALL {
        let handler = run.handler();
        port.listen(move |_| handler(port.listener().read()));
    }
    while !run.dice.is_spent() {
        run.step();
    }
    // Whatever is still armed must come out, in order.
    kernel::jump(1 << 40);
    expire();
    run.see_wait(find());
    (run.seen.take(), run.operations.get())
}

impl Run {
    fn new_timer(self: &Rc<Run>) -> Ev {
        let ev = Ev::new(self.handler());
        if self.is_tick(ev) { ev.mark(NGX_EVCORE_TIMER_PACING) } else { ev }
    }

    fn is_tick(&self, ev: Ev) -> bool {
        self.with_ticks && ev.id() % 4 == 0
    }

    fn handler(self: &Rc<Run>) -> impl Fn(Ev) + 'static {
        let run = self.clone();
        move |ev| {
            run.see_kernel();
            run.see(ev, true);
            ev.timed_out();
            run.depth.set(run.depth.get() + 1);
            match run.dice.below(8) {
                1 => run.replace(ev),
                2 => run.arm(ev),
                3 if run.depth.get() < 4 => (0..2).for_each(|_| run.step()),
                _ => {}
            }
            run.depth.set(run.depth.get() - 1);
        }
    }

    fn step(self: &Rc<Run>) {
        self.operations.set(self.operations.get() + 1);
        let (dice, ev) = (&self.dice, self.any_event());
        match dice.below(32) {
            0..=10 => self.arm(ev),
            11..=13 if ev.is_armed() => {
                if dice.one_in(2) {
                    ev.cancel()
                } else {
                    ev.cancel_prebuilt()
                }
                self.see(ev, false);
            }
            14 => self.replace(ev),
            15 => _ = ev.edit(|ev| ev.set_cancelable(u32::from(!dice.one_in(8)))),
            16..=18 => self.see_wait(find()),
            19..=22 => self.move_clock(),
            23 | 24 => {
                expire();
                self.expired_at.set(Some(kernel::now()));
            }
            25 => {
                // After the module's iteration nginx looks at the accept queue once more, so what
                // a handler posts there can run an iteration sooner than on stock.
                let queues = [Posted::Now, Posted::Next, Posted::Private, Posted::Accept];
                let is_sooner = self.form == Form::Module && self.depth.get() != 0;
                self.see(ev.post(dice.pick(&queues[..4 - usize::from(is_sooner)])), false);
            }
            26 => process(dice.pick(&[Posted::Now, Posted::Private])),
            27 if dice.one_in(4) => move_next(),
            27 if dice.one_in(32) && (self.form == Form::Patched || self.is_tree.get()) => {
                self.seen.borrow_mut().push(Seen::NoTimersLeft(no_timers_left()))
            }
            28 if self.is_tree.get() || dice.one_in(128) => {
                use_rbtree();
                self.is_tree.set(true);
                self.seen
                    .borrow_mut()
                    .push(Seen::Tree(walk_tree().into_iter().map(Ev::id).collect()));
            }
            29 => self.disturb_connection(),
            30 | 31 if self.with_loop && self.depth.get() == 0 => self.iterate(),
            _ => {}
        }
    }

    fn any_event(&self) -> Ev {
        let ev = self.dice.pick(&self.timers.borrow());
        if !self.dice.one_in(4) {
            return ev;
        }
        let conn = self.dice.pick(&self.conns.borrow());
        if conn.is_open() { self.dice.pick(&[conn.read(), conn.write()]) } else { ev }
    }

    fn arm(&self, ev: Ev) {
        let to_target = self.target.get().wrapping_sub(kernel::now());
        let delay = match self.dice.below(16) {
            0..=3 if to_target < 1 << 37 => to_target,
            4 => self.dice.span().wrapping_neg(),
            _ => self.dice.span(),
        };
        let delay = if self.config.prompt { self.without_ties(ev, delay) } else { delay };
        if self.dice.one_in(8) {
            self.target.set(kernel::now().wrapping_add(delay));
        }
        // Prompt scheduling spares connections the lazy rule, where it can.
        let is_spared = self.config.prompt && ev.is_armed() && !ev.get().data.is_null();
        let is_direct = self.dice.one_in(2) && !is_spared;
        self.see(if is_direct { ev.arm(delay) } else { ev.arm_prebuilt(delay) }, false);
    }

    /// Prompt scheduling keeps arming order only among ticks, and among modules' timeouts. So each
    /// of those kinds, and each connection's event, gets deadlines that no other has.
    fn without_ties(&self, ev: Ev, delay: usize) -> usize {
        let is_own = |key: usize| match () {
            _ if !ev.get().data.is_null() => key % 64 == ev.id() % 16 * 4 + 3,
            _ if self.is_tick(ev) => key % 4 == 2,
            _ => key % 4 < 2,
        };
        if delay as isize <= 0 {
            return delay;
        }
        (delay..).find(|delay| is_own(kernel::now() + delay)).unwrap()
    }

    /// Frees an event, and allocates another in its place.
    fn replace(self: &Rc<Run>, ev: Ev) {
        if let Some(place) = self.timers.borrow_mut().iter_mut().find(|place| **place == ev) {
            ev.withdraw();
            ev.free();
            *place = self.new_timer();
        }
    }

    fn move_clock(&self) {
        let to_target = self.target.get().wrapping_sub(kernel::now()) as isize;
        let msec = match self.dice.below(16) {
            // No nginx sets its clock back, but a program that hosts the timers may.
            0 if !self.config.prompt && self.dice.one_in(16) => -(self.dice.span() as isize),
            1 | 2 if to_target > 0 => (to_target - self.dice.span() as isize).max(0),
            3..=5 => self.dice.span() as isize,
            _ => self.dice.below(400) as isize,
        };
        if msec < 0 {
            self.expired_at.set(None);
        }
        kernel::jump(msec);
    }

    fn disturb_connection(&self) {
        let conn = self.dice.pick(&self.conns.borrow());
        match self.dice.below(4) {
            _ if !conn.is_open() => _ = conn.reopen(self.dice.pick(&ROLES)),
            0 => conn.close(),
            1 => {
                conn.close();
                conn.reopen(self.dice.pick(&ROLES));
            }
            _ => {
                _ = self
                    .dice
                    .pick(&[conn.read(), conn.write()])
                    .edit(|ev| ev.set_active(1 - ev.active()))
            }
        }
    }

    /// One iteration whose poll never sleeps, since the two sides may ask for different sleeps.
    fn iterate(&self) {
        use libc::{EPOLLERR, EPOLLHUP, EPOLLIN, EPOLLOUT, EPOLLRDHUP};
        let dice = &self.dice;
        let conns = self.conns.borrow().clone();
        if dice.one_in(4) {
            kernel::arrive(dice.pick(&Port::ALL), 0, 0);
        }
        for conn in conns.into_iter().filter(|conn| conn.is_open() && dice.one_in(2)) {
            let events = dice.pick(&[
                EPOLLIN,
                EPOLLOUT,
                EPOLLIN | EPOLLOUT,
                EPOLLIN | EPOLLRDHUP,
                EPOLLERR,
                EPOLLHUP,
            ]);
            kernel::report(conn, events, 0);
        }
        kernel::with(|kernel| kernel.mutex_is_elsewhere = dice.one_in(3));
        if dice.one_in(8) {
            kernel::back_off(2);
        }
        // nginx's clock is left stale, for the poll to update.
        kernel::work(1000 * dice.below(300) as u64);
        self.wait.set(find());
        iterate();
        self.see_kernel();
    }

    fn see(&self, ev: Ev, ran: bool) {
        let e = ev.get();
        let flags = [
            e.timer_set(),
            e.timedout(),
            e.posted(),
            e.ready(),
            e.complete(),
            e.pending_eof(),
            e.write(),
        ];
        let (id, available, key, now) = (ev.id(), e.available, e.timer.key, kernel::now());
        self.seen.borrow_mut().push(Seen::Event { id, ran, flags, available, key, now });
    }

    fn see_wait(&self, msec: usize) {
        self.see_wait_at(msec, kernel::now());
    }

    fn see_wait_at(&self, msec: usize, now: usize) {
        let since = self.expired_at.get().map_or(EXACT, |at| now.wrapping_sub(at));
        let reach = if self.with_ticks { EXACT_WITH_TICKS } else { EXACT };
        let exact = if self.config.tree { INFINITE } else { reach.saturating_sub(since) };
        self.seen.borrow_mut().push(Seen::Wait { msec, exact });
    }

    fn see_kernel(&self) {
        for call in kernel::with(|kernel| std::mem::take(&mut kernel.calls)) {
            match call {
                // Stock lets a wait of over 24 days overflow an int, so only near ones compare.
                Call::Poll { timeout, at } => {
                    let wait = self.wait.get();
                    let wait = if timeout == wait as i32 { wait } else { timeout as u32 as usize };
                    self.see_wait_at(wait.min(EXACT + 1), at);
                }
                call => self.seen.borrow_mut().push(Seen::Kernel(call)),
            }
        }
    }
}
