//! Finding and taking the timers that are due.

use std::cell::Cell;

use super::arming::trace_cancel;
use super::mistakes::{Mistake, report};
use super::{Form, Kind, Timers, list};
use crate::nginx::{DEBUG, Event, INFINITE, Msec, Node, before, host};

/// Due timers sorted by kind in one step.
const SORT_SLICE: usize = 256;

/// A timer that has been taken out of the store and marked timed out. Its handler must now run.
pub struct Due {
    pub event: Event,
    pub deadline: Msec,
}

impl Timers {
    /// nginx's `ngx_event_find_timer`.
    #[inline(always)]
    pub fn find(&'static self) -> Msec {
        match self.wheel.known_wake() {
            Some(wake) => until(wake),
            None => self.find_afresh(),
        }
    }

    #[inline(never)]
    fn find_afresh(&'static self) -> Msec {
        if self.armed() == 0 {
            return INFINITE;
        }
        let wheel = if self.form.get() == Form::Wheel { self.wheel.wake() } else { None };
        let other = self.first_outside_wheel(None);
        if !self.is_sound(other) {
            return 0;
        }
        let Some(other) = other else {
            return wheel.map_or(INFINITE, until);
        };
        self.wheel.forget_wake();
        until(other.key()).min(wheel.map_or(INFINITE, until))
    }

    /// nginx's `ngx_event_expire_timers`: every due timer, whatever its kind, in deadline order.
    #[inline(always)]
    pub fn expire(&'static self, mut fire: impl FnMut(Due)) {
        if self.form.get() == Form::Uninitialised {
            return;
        }
        self.note_time();
        let runaway = Runaway::new();
        runaway.restart(self);
        while let Some(due) = self.take_earliest() {
            let endless = runaway.step(due.event);
            fire(due);
            if endless {
                break;
            }
        }
        self.upkeep();
    }

    #[inline(always)]
    fn take_earliest(&'static self) -> Option<Due> {
        loop {
            let now = host().now();
            let mut first = if self.is_tree() { None } else { self.wheel.first_due(now) };
            if self.tree.first().is_some() || self.any_waiting() {
                first = self.first_outside_wheel(first).filter(|node| !before(now, node.key()));
            }
            if self.is_sound(first) {
                return first.map(|node| self.take(node));
            }
        }
    }

    /// The earliest of the waiting timers, the tree's and `from_wheel`. They are listed so that
    /// among equal deadlines the first was armed first.
    #[inline(never)]
    fn first_outside_wheel(&'static self, from_wheel: Option<Node>) -> Option<Node> {
        let [pacing, unmarked, timeout, immediate] =
            Kind::ALL.map(|kind| list::front(self.waiting(kind)));
        [pacing, unmarked, timeout, from_wheel, immediate, self.tree.first()]
            .into_iter()
            .fold(None, earlier)
    }

    #[inline(always)]
    fn any_waiting(&'static self) -> bool {
        self.rules.get().prompt && Kind::ALL.into_iter().any(|kind| !self.waiting(kind).is_empty())
    }

    /// True if no timer is due, as in nearly every iteration. False says nothing.
    #[inline(always)]
    pub fn is_quiet(&self) -> bool {
        self.quiet_at.get() == Some(host().now())
    }

    /// Sorts a slice of the timers that have come due into their kinds' lists, still armed.
    #[inline(always)]
    pub fn sort_due(&'static self) {
        if !self.is_quiet() {
            self.sort_slice(host().now());
        }
    }

    #[inline(never)]
    fn sort_slice(&'static self, now: Msec) {
        if !self.is_tree() && (self.wheel.may_be_due(now) || self.wheel.cursor() != now) {
            self.note_time();
            let connections = self.rules.get().connections;
            for node in (0..SORT_SLICE).map_while(|_| self.wheel.first_due(now)) {
                node.link().unlink();
                self.waiting(Kind::of(node.event(), connections)).push_back(node.link());
                self.wheel.forget_wake();
            }
            self.upkeep();
        }
        let is_due = self.any_waiting()
            || self.is_unsorted(now)
            || self.tree.first().is_some_and(|node| !before(now, node.key()));
        self.quiet_at.set((!is_due).then_some(now));
    }

    #[inline(always)]
    fn is_unsorted(&self, time: Msec) -> bool {
        self.wheel.may_be_due(time) && !self.is_tree()
    }

    /// One bounded step of the store's own work.
    #[inline(always)]
    pub fn upkeep(&'static self) {
        if !self.is_tree() {
            self.wheel.upkeep();
        }
        self.is_sound(None);
    }

    /// Whether a timer of this kind is known to be due at `time`.
    #[inline(always)]
    pub fn has_due(&'static self, kind: Kind, time: Msec) -> bool {
        !self.is_quiet() && self.first_due(kind, time).is_some()
    }

    /// Like [`Timers::has_due`], but also true if one could be among those not yet sorted.
    #[inline(always)]
    pub fn may_have_due(&'static self, kind: Kind, time: Msec) -> bool {
        !self.is_quiet() && (self.is_unsorted(time) || self.has_due(kind, time))
    }

    /// Takes the earliest timer of this kind that is due at `time`.
    pub fn take_due(&'static self, kind: Kind, time: Msec) -> Option<Due> {
        loop {
            let first = self.first_due(kind, time);
            if self.is_sound(first) {
                return first.map(|node| self.take(node));
            }
        }
    }

    #[inline(never)]
    fn first_due(&'static self, kind: Kind, time: Msec) -> Option<Node> {
        let listed = list::front(self.waiting(kind)).filter(|node| !before(time, node.key()));
        if self.tree.first().is_none_or(|node| before(time, node.key())) {
            return listed;
        }
        earlier(listed, self.tree.first_due(kind, time, self.rules.get().connections))
    }

    /// False if a debug build found damage, in a list or in this timer, and rebuilt the store.
    #[inline(always)]
    fn is_sound(&'static self, node: Option<Node>) -> bool {
        !DEBUG || self.check_store(node)
    }

    #[inline(always)]
    fn take(&'static self, node: Node) -> Due {
        let due = Due { event: node.event(), deadline: node.key() };
        trace_cancel(due.event);
        self.remove(node);
        due.event.set_timer_set(false);
        due.event.set_timedout(true);
        due
    }
}

#[inline(always)]
fn until(time: Msec) -> Msec {
    (time.wrapping_sub(host().now()) as isize).max(0) as Msec
}

/// The earlier of two timers; `a` if their deadlines are equal.
#[inline(always)]
fn earlier(a: Option<Node>, b: Option<Node>) -> Option<Node> {
    match (a, b) {
        (Some(a), Some(b)) if before(b.key(), a.key()) => Some(b),
        _ => a.or(b),
    }
}

/// Notices a run of expiries that feeds itself, which hangs a stock worker.
pub struct Runaway {
    left: Cell<u64>,
}

impl Runaway {
    /// Expiries allowed in one run, beyond one for each timer armed at its start.
    const SLACK: u64 = 10_000;

    pub const fn new() -> Runaway {
        Runaway { left: Cell::new(Runaway::SLACK) }
    }

    #[inline(always)]
    pub fn restart(&self, timers: &Timers) {
        self.left.set(timers.armed() + Runaway::SLACK);
    }

    /// Counts an expiry. True, with a line in the log, for the one that shows the run endless.
    #[inline(always)]
    pub fn step(&self, event: Event) -> bool {
        let endless = self.left.replace(self.left.get().wrapping_sub(1)) == 0;
        if endless {
            report(Mistake::EndlessRearming, event.handler());
        }
        endless
    }
}
