//! Arming and cancelling.
//!
//! There are two routes. [`Timers::arm`] and [`Timers::cancel`] are nginx's inlines. Modules built
//! against stock headers have those compiled in, and reach [`Timers::insert`] and
//! [`Timers::delete`] through nginx's rbtree calls.
//!
//! Each entry point handles the common case with no call and no stack frame, and leaves by a
//! jump for anything else.

use super::mistakes::{Mistake, report};
use super::{Form, Kind, LEDGER, Timers, increment, kind, list};
use crate::nginx::log::{EVENT, debug};
use crate::nginx::{DEBUG, Event, Msec, Node, before, host, sys};

/// The longest delay, some 8,900 years. It keeps any two keys comparable by their difference.
pub const MAX_DELAY: Msec = 1 << 48;

const LAZY_DELAY: usize = sys::NGX_TIMER_LAZY_DELAY as usize;

impl Timers {
    /// nginx's `ngx_event_add_timer`.
    #[inline(always)]
    pub fn arm(&'static self, event: Event, delay: Msec) {
        if delay as isize <= 0
            || !self.ordinary.passes(event.address())
            || event.timer().data() != 0
        {
            return self.arm_by_kind(event, delay);
        }
        self.arm_lazily(event, delay);
    }

    /// nginx's `ngx_event_del_timer`.
    #[inline(always)]
    pub fn cancel(&'static self, event: Event) {
        trace_cancel(event);
        event.set_timer_set(false);
        self.delete(event.timer());
    }

    /// `ngx_rbtree_insert` on the timer tree: the caller has set the key, and sets the flag.
    #[inline(always)]
    pub fn insert(&'static self, node: Node) {
        let key = node.key();
        if !self.is_plain(key.wrapping_sub(host().now())) {
            return self.insert_carefully(node);
        }
        self.list_new(node, key);
    }

    /// `ngx_rbtree_delete` on the timer tree.
    #[inline(always)]
    pub fn delete(&'static self, node: Node) {
        if !self.undue.passes(node.key()) || DEBUG && !self.check_out(node.event()) {
            return self.delete_carefully(node.event());
        }
        node.link().unlink();
        node.clear();
        increment(&self.removed);
    }

    /// Takes note of nginx's clock, so that cancelling can tell a due timer without reading it.
    #[inline(always)]
    pub fn note_time(&self) {
        self.set_time(self.undue.latest(host().now()));
    }

    #[inline(always)]
    pub(super) fn set_time(&self, time: Msec) {
        self.undue.set(time, self.form.get() == Form::Wheel);
    }

    #[inline(always)]
    fn is_plain(&self, delay: Msec) -> bool {
        delay.wrapping_sub(1) < self.plain_delays.get()
    }

    /// Whether an armed timer is in a list. The tree's nodes point at nodes, never at links.
    #[inline(always)]
    fn is_listed(&self, node: Node) -> bool {
        !self.is_tree() && (self.tree.first().is_none() || list::is_intact(node.link()))
    }

    #[inline(always)]
    fn runs_full_length(&self, event: Event) -> bool {
        let rules = self.rules.get();
        rules.prompt && Kind::of(event, rules.connections) == Kind::Timeout
    }

    /// When a timeout starts. nginx's clock is as old as the running handler.
    #[inline(always)]
    fn timeout_start(&self) -> Msec {
        if !self.rules.get().fresh_clock {
            return host().now();
        }
        let coarse = host().event_loop().coarse_msec();
        let cached = host().now();
        if before(cached, coarse) { coarse } else { cached }
    }

    #[inline(never)]
    fn arm_by_kind(&'static self, event: Event, delay: Msec) {
        if !self.is_plain(delay) {
            return self.arm_carefully(event, delay);
        }
        if !self.runs_full_length(event) {
            return self.arm_lazily(event, delay);
        }
        self.arm_at(event, self.timeout_start().wrapping_add(delay), delay);
    }

    #[inline(always)]
    fn arm_lazily(&'static self, event: Event, delay: Msec) {
        let key = host().now().wrapping_add(delay);
        if !is_lazy(event, key) {
            self.arm_at(event, key, delay);
        }
    }

    /// Arms or moves a timer whose delay is positive.
    #[inline(always)]
    fn arm_at(&'static self, event: Event, key: Msec, delay: Msec) {
        let node = event.timer();
        if DEBUG && event.timer_set() {
            self.cancel(event);
        }
        if DEBUG || !event.timer_set() {
            trace_arm(event, key, delay);
            event.set_timer_set(true);
            node.set_key(key);
            return self.list_new(node, key);
        }
        if !self.undue.passes(node.key()) {
            return self.arm_at_carefully(event, key, delay);
        }
        node.link().unlink();
        node.set_key(key);
        self.list(node, key);
    }

    /// Counts and lists a timer that was not armed.
    #[inline(always)]
    fn list_new(&'static self, node: Node, key: Msec) {
        if DEBUG {
            self.check_unarmed(node.event());
        }
        increment(&self.added);
        self.list(node, key);
        if DEBUG {
            LEDGER.borrow_mut().record(node.event(), false);
        }
    }

    #[inline(always)]
    fn list(&'static self, node: Node, key: Msec) {
        if !self.wheel.try_insert(node, key) {
            self.list_carefully(node);
        }
    }

    #[cold]
    #[inline(never)]
    fn list_carefully(&'static self, node: Node) {
        bound_delay(node);
        self.place(node, false);
    }

    #[cold]
    #[inline(never)]
    fn arm_carefully(&'static self, event: Event, delay: Msec) {
        if self.runs_full_length(event) {
            let start = if delay as isize > 0 { self.timeout_start() } else { host().now() };
            return self.arm_at_carefully(event, start.wrapping_add(delay), delay);
        }
        let key = host().now().wrapping_add(delay);
        if !is_lazy(event, key) {
            self.arm_at_carefully(event, key, delay);
        }
    }

    #[cold]
    #[inline(never)]
    fn arm_at_carefully(&'static self, event: Event, key: Msec, delay: Msec) {
        if event.timer_set() {
            self.cancel(event);
        }
        trace_arm(event, key, delay);
        event.set_timer_set(self.admit(event.timer(), key));
    }

    #[cold]
    #[inline(never)]
    fn insert_carefully(&'static self, node: Node) {
        self.admit(node, node.key());
    }

    /// Adds a timer with any key in any state of the store. False if it is refused.
    fn admit(&'static self, node: Node, key: Msec) -> bool {
        let event = node.event();
        if self.form.get() == Form::Uninitialised {
            report(Mistake::ArmedBeforeInit, event.handler());
            node.clear();
            return false;
        }
        if DEBUG {
            self.check_unarmed(event);
        }
        if self.is_in_dying_pool(event) {
            report(Mistake::ArmedInDyingPool, event.handler());
            node.clear();
            return false;
        }
        node.set_key(key);
        let delay = bound_delay(node);
        self.enter(node, delay <= 0 && self.rules.get().prompt);
        true
    }

    /// Counts and places a timer whose key is set.
    pub(super) fn enter(&'static self, node: Node, immediate: bool) {
        increment(&self.added);
        self.place(node, immediate);
        if DEBUG {
            LEDGER.borrow_mut().record(node.event(), immediate);
        }
    }

    pub(super) fn place(&'static self, node: Node, immediate: bool) {
        let (key, now) = (node.key(), host().now());
        if self.form.get() == Form::Wheel && before(now, self.wheel.cursor()) {
            self.rewind(now);
        }
        self.wheel.forget_wake();
        self.quiet_at.set(None);
        let oldest = if immediate { now } else { self.wheel.cursor() };
        if self.form.get() == Form::Tree || before(key, oldest) {
            self.note_time();
            kind::set_immediate(node, immediate);
            return self.tree.insert(node);
        }
        if immediate {
            self.waiting(Kind::Immediate).push_back(node.link());
        } else {
            self.wheel.insert(node, key);
        }
    }

    #[cold]
    #[inline(never)]
    fn delete_carefully(&'static self, event: Event) {
        let node = event.timer();
        if DEBUG && !self.check_armed(event) {
            return node.clear();
        }
        if !node.has_links() || !self.is_listed(node) && !self.tree.contains(node) {
            report(Mistake::NotArmed, event.handler());
            return node.clear();
        }
        let is_due = !before(host().now(), node.key());
        if is_due && Kind::of(event, self.rules.get().connections) == Kind::Timeout {
            increment(&self.met);
        }
        self.remove(node);
    }

    /// Takes an armed timer out of the store.
    #[inline(always)]
    pub(super) fn remove(&'static self, node: Node) {
        if self.is_listed(node) {
            node.link().unlink();
        } else {
            self.tree.remove(node);
        }
        node.clear();
        increment(&self.removed);
        if DEBUG {
            LEDGER.borrow_mut().remove(node.event());
        }
    }
}

/// Brings a timer's key within `MAX_DELAY` of now, and returns the delay that it had.
fn bound_delay(node: Node) -> isize {
    let (now, limit) = (host().now(), MAX_DELAY as isize);
    let delay = node.key().wrapping_sub(now) as isize;
    if delay < 0 {
        report(Mistake::NegativeDelay, node.event().handler());
    } else if delay > limit {
        report(Mistake::HugeDelay, node.event().handler());
    }
    node.set_key(now.wrapping_add_signed(delay.clamp(-limit, limit)));
    delay
}

/// nginx's lazy rule: an armed timer stays where it is if the new deadline is close to the old.
#[inline(always)]
fn is_lazy(event: Event, key: Msec) -> bool {
    let old = event.timer().key();
    let lazy = event.timer_set() && (key.wrapping_sub(old) as isize).unsigned_abs() < LAZY_DELAY;
    if lazy {
        debug!(EVENT, event.log(), "event timer: {}, old: {old}, new: {key}", event.ident());
    }
    lazy
}

#[inline(always)]
fn trace_arm(event: Event, key: Msec, delay: Msec) {
    debug!(EVENT, event.log(), "event timer add: {}: {}:{key}", event.ident(), delay as isize);
}

#[inline(always)]
pub(super) fn trace_cancel(event: Event) {
    debug!(EVENT, event.log(), "event timer del: {}: {}", event.ident(), event.timer().key());
}
