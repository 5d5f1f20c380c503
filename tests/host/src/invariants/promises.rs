//! What prompt scheduling promises, checked against all that a script does.
//!
//! Deadlines are in milliseconds, and all other times in microseconds.

use std::collections::BTreeMap;

use crate::kernel::{self, micros};
use crate::*;

const LAZY_DELAY: usize = 300;
const PACING: u8 = 0xE1;
const TIMEOUT: u8 = 0xE2;
/// A module's timer may overtake input once this many more have been armed.
const PILE: u64 = 256;
/// Ticks may run for this long at a time, and get this far ahead of their half of the worker.
const SLICE: u64 = 250;
const BURST_OF_TICKS: u64 = 10_000;
/// How far light clients may get ahead of their half.
const BURST: u64 = 2000;
/// For this long, what a handler has posted holds timeouts back.
const KEEPS_PLACE: u64 = 20_000;
/// After a handler this long, a connection's timeout may start again from its end.
const LONG_HANDLER: u64 = 700_000;
/// More polls than this in a row that neither sleep nor lead to a handler are a spin.
const IDLE_POLLS: u32 = 8;

#[derive(Clone, Copy, PartialEq)]
pub enum Cause {
    Timer {
        delay: usize,
    },
    Input,
    /// A posted event, a listener, or input on a pooled connection.
    Other,
}

#[derive(Clone, Copy, Debug)]
struct Armed {
    ev: Ev,
    delay: usize,
    not_before: usize,
    /// Counted from the end of the handler that armed it, once that is known.
    not_after: Option<usize>,
    /// The key, as last seen. Firing zeroes it.
    key: usize,
    is_tick: bool,
    /// How many timers in a row have led to it. From three on it may be taken for a tick.
    repeats: u32,
    /// Whether it must wait for datagrams, and whether it might.
    is_for_datagram: bool,
    may_be_for_datagram: bool,
    serial: u64,
}

/// What a handler follows from: input or a timer that timeouts later than `time` must wait for.
#[derive(Clone, Copy)]
struct Root {
    time: u64,
    began: u64,
}

#[derive(Clone, Copy)]
struct Running {
    ev: Ev,
    cause: Cause,
    began: u64,
    repeats: u32,
    root: Option<Root>,
    /// Whether its connection has been closed since it began.
    is_closed: bool,
    /// How many of the queued turns it has overtaken.
    overtook: usize,
}

/// A connection that a poll has reported, and what has run since.
struct Queued {
    conn: Conn,
    overtakers: u64,
    last_overtaker: u64,
    others: u64,
    is_before_quit: bool,
}

#[derive(Default)]
pub struct Promises {
    has_inline_callers: bool,
    /// Until one has armed a connection's timer, a patched nginx does not know of them.
    has_heard_inline: bool,
    /// Whether polls report by posting, so that a report is one with an event that is posted.
    method_posts: bool,
    /// By the event's id.
    armed: BTreeMap<usize, Armed>,
    posted: BTreeMap<usize, Option<Root>>,
    roles: BTreeMap<usize, Role>,
    /// Input that has not been read, with when it comes.
    unread: Vec<(u64, Conn)>,
    queue: Vec<Queued>,
    running: Option<Running>,
    armings: u64,
    longest_handler: u64,
    /// No less than what ticks have cost: since the poll, and beyond their half of the worker.
    ticks_since_poll: u64,
    ticks_lead: u64,
    idle_polls: u32,
    /// In this iteration. Only what was posted from outside the loop runs sooner.
    has_polled: bool,
    has_had_datagram: bool,
    is_told_to_quit: bool,
    is_exiting: bool,
}

fn true_msec() -> usize {
    micros() as usize / 1000
}

fn is_connections(ev: Ev) -> bool {
    !ev.get().data.is_null()
}

impl Promises {
    pub fn new(has_inline_callers: bool, method_posts: bool) -> Promises {
        Promises { has_inline_callers, method_posts, ..Promises::default() }
    }

    pub fn are_all_kept(&self) -> bool {
        self.armed.is_empty()
            && self.posted.is_empty()
            && self.unread.is_empty()
            && kernel::with(|kernel| kernel.waiting.iter().all(|port| port.is_empty()))
    }

    pub fn cause(&self) -> Cause {
        self.running.unwrap().cause
    }

    pub fn delay_of(&self, ev: Ev) -> Option<usize> {
        self.armed.get(&ev.id()).map(|armed| armed.delay)
    }

    pub fn opened(&mut self, conn: Conn, role: Role) {
        self.roles.insert(conn.0.addr(), role);
        self.unread.retain(|input| input.1 != conn);
        if let Some(running) = &mut self.running {
            let overtaken = &self.queue[..running.overtook];
            running.overtook -= overtaken.iter().filter(|queued| queued.conn == conn).count();
            running.is_closed |= Conn::of(running.ev) == conn;
        }
        self.queue.retain(|queued| queued.conn != conn);
        self.withdrawn(conn.read());
        self.withdrawn(conn.write());
    }

    pub fn sent(&mut self, conn: Conn, after: u64) {
        self.unread.push((micros() + after, conn));
    }

    pub fn cancelled(&mut self, ev: Ev) {
        self.armed.remove(&ev.id());
    }

    pub fn withdrawn(&mut self, ev: Ev) {
        self.cancelled(ev);
        self.posted.remove(&ev.id());
    }

    pub fn posting(&mut self, ev: Ev, posted: Posted) {
        let root = self.running.and_then(|running| running.root).filter(|_| posted == Posted::Now);
        if !ev.is_posted() {
            self.posted.insert(ev.id(), root);
        }
    }

    pub fn arming(&mut self, ev: Ev, delay: usize, is_inline: bool) {
        let (running, mark) = (self.running.unwrap(), ev.get().timer.data);
        let is_lazy = (is_inline || !is_connections(ev) && mark != TIMEOUT)
            && (kernel::now() + delay).abs_diff(ev.key()) < LAZY_DELAY;
        if let Some(armed) = self.armed.get_mut(&ev.id()).filter(|_| is_lazy) {
            // The library hears nothing. It knows only that the connection had an event.
            let is_own = is_connections(ev) && Conn::of(ev) == Conn::of(running.ev);
            if self.has_heard_inline
                && is_own
                && !running.is_closed
                && !armed.is_tick
                && armed.delay == delay
            {
                armed.not_before = true_msec() + delay;
            }
            return;
        }
        self.armings += 1;
        self.has_heard_inline |= is_inline && is_connections(ev);
        let may_repeat = !is_connections(ev) && mark != TIMEOUT && delay < 1000;
        let is_for_datagram = if is_connections(ev) {
            self.role(Conn::of(ev)) == Role::Session
        } else {
            mark == TIMEOUT || running.ev == Port::Datagrams.listener().read()
        };
        let armed = Armed {
            ev,
            delay,
            not_before: if delay == 0 { 0 } else { true_msec() + delay },
            not_after: None,
            key: 0,
            is_tick: delay == 0 || mark == PACING || ev.get().delayed() != 0,
            repeats: if may_repeat { running.repeats } else { 0 },
            is_for_datagram,
            may_be_for_datagram: is_for_datagram || !is_connections(ev),
            serial: self.armings,
        };
        self.armed.insert(ev.id(), armed);
    }

    pub fn told_to_quit(&mut self) {
        if !std::mem::replace(&mut self.is_told_to_quit, true) {
            self.queue.iter_mut().for_each(|queued| queued.is_before_quit = true);
        }
    }

    pub fn poll_begins(&mut self, timeout: i32) {
        self.look_around();
        (self.ticks_since_poll, self.has_polled) = (0, true);
        self.idle_polls = if timeout == 0 { self.idle_polls + 1 } else { 0 };
        assert!(self.idle_polls <= IDLE_POLLS, "the loop spins");
        if timeout == 0 {
            return;
        }
        assert!(self.queue.is_empty() && self.posted.is_empty(), "the poll sleeps on work");
        let wake = true_msec() + timeout as u32 as usize;
        for armed in self.armed.values() {
            let latest = armed.not_after.unwrap() + self.grace(armed);
            assert!(wake <= latest, "the poll sleeps until {wake}, past a deadline of {latest}");
        }
    }

    pub fn handler_begins(&mut self, ev: Ev) {
        let is_locked = self.has_polled && kernel::with(|kernel| kernel.locked);
        assert!(!is_locked, "a handler ran under the accept mutex");
        self.look_around();
        self.idle_polls = 0;
        let (began, conn) = (micros(), Conn::of(ev));
        let mut running = Running {
            ev,
            cause: Cause::Other,
            began,
            repeats: 0,
            root: None,
            is_closed: false,
            overtook: 0,
        };
        if ev.timed_out() {
            let armed = self.armed.remove(&ev.id()).expect("a timer fired that was not armed");
            self.check_firing(&armed);
            (running.cause, running.repeats) =
                (Cause::Timer { delay: armed.delay }, armed.repeats + 1);
            let due = armed.key + self.grace(&armed);
            running.root = Some(Root { time: 1000 * due as u64, began });
        } else if !ev.is_posted() && self.posted.contains_key(&ev.id()) {
            running.root = self.posted.remove(&ev.id()).unwrap();
        } else if ev.get().accept() == 0 {
            let place = self.queue.iter().position(|queued| queued.conn == conn);
            let place = place.expect("a handler ran for no reason");
            let queued = self.queue.remove(place);
            if self.role(conn) != Role::Pooled {
                self.check_turn(&queued);
                (running.cause, running.overtook) = (Cause::Input, place);
            }
            let came = self.unread.iter().filter(|input| input.1 == conn).map(|input| input.0);
            running.root =
                came.min().filter(|&time| time <= began).map(|time| Root { time, began });
            self.read(conn);
        }
        self.running = Some(running);
    }

    pub fn handler_ended(&mut self) {
        let running = self.running.take().unwrap();
        let cost = micros() - running.began;
        self.longest_handler = self.longest_handler.max(cost);
        for armed in self.armed.values_mut() {
            armed.not_after.get_or_insert(true_msec() + armed.delay);
            armed.key = armed.ev.key();
            if cost > LONG_HANDLER && is_connections(armed.ev) {
                armed.not_after = Some(true_msec() + armed.delay);
            }
        }
        for (place, queued) in self.queue.iter_mut().enumerate() {
            if place < running.overtook {
                queued.overtakers += std::mem::replace(&mut queued.last_overtaker, cost);
            } else {
                queued.others += cost;
            }
        }
        if running.cause == Cause::Input {
            self.ticks_lead = self.ticks_lead.saturating_sub(cost);
        } else {
            self.ticks_lead += cost;
            self.ticks_since_poll += cost;
        }
    }

    pub fn iteration_ended(&mut self, begins_to_exit: bool) {
        self.look_around();
        self.has_polled = false;
        if begins_to_exit {
            self.is_exiting = true;
            self.check_tree();
            let is_cut = self.queue.iter().any(|queued| queued.is_before_quit);
            assert!(!is_cut, "shutdown began before a request that had come was served");
        }
        if self.is_exiting && no_timers_left() == 0 {
            let is_done = self.armed.is_empty() && self.queue.is_empty() && self.posted.is_empty();
            assert!(is_done, "the worker would exit with work to do");
        }
    }

    pub fn check_tree(&self) {
        let mut found: Vec<usize> = walk_tree().into_iter().map(Ev::id).collect();
        found.sort();
        assert!(found.iter().eq(self.armed.keys()), "the tree does not hold the armed timers");
    }

    fn read(&mut self, conn: Conn) {
        self.unread.retain(|input| input.1 != conn || input.0 > micros());
        kernel::forget(conn, micros());
    }

    fn role(&self, conn: Conn) -> Role {
        self.roles[&conn.0.addr()]
    }

    /// How late a connection's timeout may be, for the re-armings that the library cannot see.
    fn grace(&self, armed: &Armed) -> usize {
        let may_have = self.has_inline_callers && is_connections(armed.ev) && !armed.is_tick;
        if may_have { LAZY_DELAY + self.longest_handler as usize / 1000 + 1 } else { 0 }
    }

    /// Takes note of what the kernel and the library have done since they last called.
    fn look_around(&mut self) {
        for conn in kernel::with(|kernel| std::mem::take(&mut kernel.reported)) {
            if self.method_posts && self.posted.contains_key(&conn.read().id()) {
                self.read(conn);
            } else if self.queue.iter().all(|queued| queued.conn != conn) {
                let (overtakers, last_overtaker, others) = (0, 0, 0);
                let is_before_quit = false;
                self.queue.push(Queued {
                    conn,
                    overtakers,
                    last_overtaker,
                    others,
                    is_before_quit,
                });
            }
        }
        for armed in self.armed.values_mut().filter(|armed| armed.ev.is_armed()) {
            armed.key = armed.ev.key();
        }
        self.has_had_datagram |= kernel::with(|kernel| !kernel.waiting[1].is_empty());
    }

    fn check_firing(&self, armed: &Armed) {
        let (now, Armed { not_before, delay, key, .. }) = (true_msec(), *armed);
        assert!(now >= not_before, "a timer of {delay} ms fired at {now}, before {not_before}");
        let has_piled_up = !is_connections(armed.ev) && self.armings - armed.serial >= PILE;
        if armed.is_tick || armed.repeats >= 3 || has_piled_up {
            return;
        }
        let deadline = 1000 * key as u64;
        // What is reported by posting, and belongs in no queue, is like any posted event.
        let is_queued = |conn| !self.method_posts || self.role(conn) != Role::Pooled;
        let overtakes = self.unread.iter().any(|&(time, conn)| time < deadline && is_queued(conn));
        assert!(!overtakes, "a timeout overtook input");

        let datagram = kernel::with(|kernel| kernel.waiting[1].front().map(|first| first.0));
        let overtakes = armed.is_for_datagram && datagram.is_some_and(|time| time < deadline);
        assert!(!overtakes, "a timeout overtook a datagram");

        for other in self.armed.values() {
            let may_wait = other.may_be_for_datagram && !other.is_tick && self.has_had_datagram;
            let is_earlier = other.key + self.grace(other) < key;
            assert!(may_wait || !is_earlier, "a timeout for {key} overtook {other:?}");
        }
        for root in self.posted.values().flatten() {
            let is_long = micros() - root.began >= KEEPS_PLACE;
            assert!(is_long || root.time >= deadline, "a timeout overtook a posted event");
        }
    }

    fn check_turn(&self, queued: &Queued) {
        assert!(queued.overtakers <= queued.others + BURST, "a client waited over twice as long");
        if self.ticks_since_poll < SLICE && self.ticks_lead < BURST_OF_TICKS {
            let is_due =
                |armed: &Armed| armed.is_tick && armed.delay != 0 && armed.key <= true_msec();
            assert!(!self.armed.values().any(is_due), "a turn began while a tick was due");
        }
    }
}
