//! The worker: the one owner of the library's state, and the only caller of handlers.
//!
//! Any handler may call straight back into the library. So the state is in `Cell`s and
//! `RefCell`s, and no borrow is held across [`Worker::call`].
//!
//! - [`prompt`] and [`stock`]: the two orders in which an iteration can go.
//! - [`poll`] and [`intake`]: asking the kernel, and queueing what it reports.
//! - [`follow_ups`]: posted events, and timers with no delay.
//! - [`listeners`]: accepting, and leaving that to other workers.
//! - [`sessions`]: what is kept for each connection.
//! - [`attachment`]: where nginx's own loop ends and ours begins, in each form.

mod attachment;
mod follow_ups;
mod intake;
mod listeners;
mod poll;
mod prompt;
mod sessions;
mod stock;

use std::cell::{Cell, RefCell};

pub use follow_ups::{drain, move_next};

use crate::balance::Balance;
use crate::nginx::{
    Connection, ConnectionTable, Cycle, Event, Global, LoopHost, Msec, Queue, ReadyList, host,
};
use crate::observe::{Cause, Format, Lag, Linger, Modes, Observer};
use crate::scheduler::{GIVE_WAY_AFTER, Gathering, MS, Poll, Scheduler, Valve};
use crate::timers::{Due, Origin, Timers};
use listeners::Listeners;
use sessions::Sessions;

pub static WORKER: Global<Worker> = Global(Worker::new());

/// A process's configuration.
#[derive(Clone, Copy)]
pub struct Settings {
    /// Whether nginx's own timer code and loop are still there.
    pub is_module: bool,
    pub prompt: bool,
    pub tree: bool,
    pub ledger: bool,
    pub timer_resolution: bool,
    pub multi_accept: bool,
    pub wants_lag: bool,
    pub epoll_events: usize,
    /// The fewer of `worker_connections` and the descriptors that the process may open.
    pub capacity: usize,
    /// In nanoseconds.
    pub stall_threshold: Option<u64>,
    /// The worker's number, if it is a worker.
    pub slot: Option<u32>,
    /// Its place in nginx's table of processes.
    pub process_slot: u32,
}

/// What a turn in the queue is for.
#[derive(Clone, Copy)]
enum Work {
    /// What polls have reported of a connection, unless its ticket has changed since.
    Report {
        index: u32,
        ticket: u32,
        came: poll::Arrival,
    },
    /// With the number of connections or datagrams left to take, if it has begun.
    Listener {
        index: u32,
        left: Option<u32>,
    },
    Posted(follow_ups::Batch),
}

pub struct Worker {
    pub timers: Timers,
    pub observer: Observer,
    pub balance: Balance,
    settings: Cell<Settings>,
    cycle: Cell<Option<Cycle>>,
    connections: Cell<ConnectionTable>,
    /// The last reading of the clock, and when nginx's copy of it goes out of date.
    now: Cell<u64>,
    next_msec: Cell<u64>,
    /// When the running handler began, and for whom it runs.
    running: Cell<Option<(u64, Origin)>>,
    /// Whether a handler of this turn was told to give way.
    gave_way: Cell<bool>,
    has_begun: Cell<bool>,
    /// Turns taken, which are what stock would count as events.
    turns: Cell<u64>,
    /// Where the valve stands: see [`crate::timers::Horizons`].
    valve_time: Cell<Msec>,
    /// The poll that was the last when the process was told to quit.
    quit_after: Cell<Option<Poll>>,
    polling: poll::Polling,
    ready: Cell<ReadyList>,
    scheduler: RefCell<Scheduler<Work>>,
    valve: RefCell<Valve>,
    gathering: RefCell<Gathering<Origin>>,
    sessions: RefCell<Sessions>,
    listeners: RefCell<Listeners>,
    spare_queues: RefCell<Vec<Queue>>,
    lag: Lag,
    linger: Linger,
}

impl Worker {
    const fn new() -> Worker {
        Worker {
            timers: Timers::new(),
            observer: Observer::new(),
            balance: Balance::new(),
            settings: Cell::new(Settings {
                is_module: false,
                prompt: false,
                tree: false,
                ledger: false,
                timer_resolution: false,
                multi_accept: false,
                wants_lag: false,
                epoll_events: 0,
                capacity: 0,
                stall_threshold: None,
                slot: None,
                process_slot: 0,
            }),
            cycle: Cell::new(None),
            connections: Cell::new(ConnectionTable::EMPTY),
            now: Cell::new(0),
            next_msec: Cell::new(0),
            running: Cell::new(None),
            gave_way: Cell::new(false),
            has_begun: Cell::new(false),
            turns: Cell::new(0),
            valve_time: Cell::new(0),
            quit_after: Cell::new(None),
            polling: poll::Polling::new(),
            ready: Cell::new(ReadyList::new()),
            scheduler: RefCell::new(Scheduler::new()),
            valve: RefCell::new(Valve::new()),
            gathering: RefCell::new(Gathering::new()),
            sessions: RefCell::new(Sessions::new()),
            listeners: RefCell::new(Listeners::new()),
            spare_queues: RefCell::new(Vec::new()),
            lag: Lag::new(),
            linger: Linger::new(),
        }
    }

    /// Readies the loop in a process whose connections are allocated.
    pub fn start(&'static self, cycle: Cycle, settings: Settings) {
        let (connections, now) = (cycle.connections(), self.read_clock());
        let scheduled = if settings.prompt { connections } else { ConnectionTable::EMPTY };
        self.settings.set(settings);
        self.cycle.set(Some(cycle));
        self.connections.set(connections);
        self.next_msec.set(0);
        self.has_begun.set(false);
        self.quit_after.set(None);

        if settings.is_module {
            self.timers.take_over();
        }
        self.timers.configure(scheduled, settings.tree, settings.ledger);
        self.timers.tree().set_log(cycle);

        self.scheduler.replace(Scheduler::new());
        self.scheduler.borrow_mut().polls.start(host().now());
        self.valve.replace(Valve::new());
        self.gathering.replace(Gathering::new());
        self.valve_time.set(host().now());
        self.sessions.replace(Sessions::for_table(scheduled));
        self.polling.start(now);

        self.lag.start(cycle, settings.wants_lag);
        self.linger.start();
        self.observer.start(cycle, settings.slot, settings.stall_threshold, now);
        self.publish_modes();
        self.start_listening(cycle);
    }

    pub fn is_prompt(&self) -> bool {
        self.settings.get().prompt
    }

    /// Whether the running handler should return, and go on in a later iteration.
    pub fn should_give_way(&'static self) -> bool {
        let Some((began, _)) = self.running.get().filter(|_| self.is_prompt()) else {
            return false;
        };
        let now = nginx().monotonic_ns();
        let should = now - began >= GIVE_WAY_AFTER
            || !self.timers.is_expiring() && self.timers.has_tick_by((now / MS) as Msec);
        self.gave_way.set(self.gave_way.get() || should);
        should
    }

    /// Gives modules that walk the timers a real tree.
    pub fn move_timers_to_tree(&'static self) {
        self.timers.move_to_tree();
        self.publish_modes();
    }

    /// How long a connection has waited for the worker, in milliseconds: in all, or for its
    /// current request. With no connection, it is the one that the running handler works for.
    pub fn lag(&self, connection: Option<Connection>, in_all: bool) -> Msec {
        let Some((began, origin)) = self.running.get() else { return 0 };
        let table = self.connections.get();
        let index =
            connection.map_or(origin.session().map(|index| index as usize), |c| table.index_of(c));
        (self.lag.read(index, in_all, began) / MS) as Msec
    }

    /// The status page, with this worker's own figures up to date.
    pub fn status(&'static self, format: Format) -> (&'static str, String) {
        let cycle = self.cycle.get().expect("the status page is served after the start");
        self.publish_gauges(cycle);
        self.observer.status(format, cycle, nginx().monotonic_ns())
    }

    /// Runs an event's handler on behalf of `origin`.
    #[inline]
    fn call(&'static self, event: Event, cause: Cause, origin: Origin) {
        let (began, address, began_msec) = (self.now.get(), event.address(), host().now());
        let outer = self.running.replace(Some((began, origin)));
        self.timers.handler_begins(origin);
        let running = self.observer.handler_begins(event, cause, began);

        // SAFETY: no caller holds a borrow, or a handle to any event but a connection's own.
        unsafe { event.call() };

        if cause == Cause::Accept {
            self.listeners.borrow_mut().note_errno();
        }
        let (ended, is_prompt) = (self.read_clock(), self.is_prompt());
        if is_prompt {
            self.update_nginx_clock();
        }
        if self.observer.handler_ended(running, ended) {
            self.read_clock();
        }
        self.running.set(outer);
        if is_prompt {
            self.update_nginx_clock();
            self.sessions.borrow_mut().handler_ended(&self.timers, address, origin, began_msec);
        }
    }

    /// Runs a timer's handler.
    #[inline]
    fn fire(&'static self, due: Due) -> Origin {
        let now = self.now.get();
        let whole_msecs = ((now / MS) as Msec).wrapping_sub(due.deadline) as i64;
        let lateness = whole_msecs.saturating_mul(MS as i64).saturating_add((now % MS) as i64);
        // A negative delay can put a deadline before the machine started.
        let lateness = (lateness.max(0) as u64).min(now);
        self.observer.record().timer_lateness.observe(lateness);

        let origin = self.origin_of(due.event, due.origin);
        self.lag.note_timer(origin.session(), lateness);
        self.call(due.event, Cause::Timer, origin);
        self.timers.expiry_ended();
        origin
    }

    #[inline]
    fn read_clock(&self) -> u64 {
        self.now.set(nginx().monotonic_ns());
        self.now.get()
    }

    /// Brings nginx's clock up to the last reading. Having that reading anyway, prompt scheduling
    /// does so under `timer_resolution` too, and timers run their whole delay there as well.
    #[inline]
    fn update_nginx_clock(&self) {
        if self.now.get() >= self.next_msec.get() {
            self.next_msec.set((self.now.get() / MS + 1) * MS);
            nginx().time_update();
        }
    }

    #[inline]
    fn publish_gauges(&self, cycle: Cycle) {
        let record = self.observer.record();
        record.connections.set(cycle.open_connections() as u64);
        if !self.settings.get().is_module {
            record.timers_armed.set(self.timers.armed());
        }
    }

    fn publish_modes(&self) {
        let shutting_down = self.connections.get().len() != 0 && nginx().exiting() != 0;
        self.observer.record().set_modes(Modes {
            prompt: self.is_prompt(),
            tree: self.timers.is_tree(),
            shutting_down,
        });
    }
}

#[inline]
fn nginx() -> LoopHost {
    host().event_loop()
}
