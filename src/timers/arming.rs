//! Arming and cancelling.
//!
//! Both routes try the same two short cuts, which make no call: a connection's timeout whose
//! stand-in is filed early enough already, and a plain timer whose list is open. [`Timers::file`]
//! does everything else, and would do those two as well.

use super::lists::Line;
use super::mistakes::Mistake;
use super::note::{self, Kind, Mark, Note, has_mark};
use super::wheel::Lists;
use super::{Form, Timers, increment};
use crate::nginx::log::{EVENT, debug};
use crate::nginx::{DEBUG, Event, Msec, Node, Tail, before, earlier, host, later, sys};

/// The longest delay, some 8,900 years. It keeps any two keys comparable by their difference.
const MAX_DELAY: Msec = 1 << 48;
/// The longest for the short cuts, and the furthest ahead that a stand-in is filed: 12 days. It
/// keeps a key and that time comparable by their low 32 bits.
pub(super) const MAX_USUAL_DELAY: Msec = 1 << 30;
/// A timer that repeats is a tick only if its delay is shorter than this. Longer ones are
/// heartbeats, which watch for input.
const MAX_TICK_DELAY: Msec = 1000;
/// How many of a handler's armings of listed timers read the true clock.
pub(super) const EXACT_ARMINGS: u32 = 8;

const LAZY_DELAY: usize = sys::NGX_TIMER_LAZY_DELAY as usize;
const STAND_IN: u32 = Note::stand_in(0).tail().tag();

/// On whose behalf a handler runs. The timers that it arms inherit this.
#[derive(Clone, Copy)]
pub struct Origin(Tail);

impl Origin {
    pub const NOBODY: Origin = Origin::new(None, false);

    /// `session` is the index of the client's connection.
    #[inline]
    pub const fn new(session: Option<u32>, is_for_datagram: bool) -> Origin {
        let word = if let Some(session) = session { session + 1 } else { 0 };
        Origin(
            Note { kind: Kind::Timeout, repeats: 0, is_for_datagram, span: Note::MAX_SPAN, word }
                .tail(),
        )
    }

    pub fn session(self) -> Option<u32> {
        self.0.word.checked_sub(1)
    }

    pub fn is_for_datagram(self) -> bool {
        self.0.flags != Origin::NOBODY.0.flags
    }
}

/// A timer whose handler is running, and may have freed it.
#[derive(Clone, Copy)]
pub(super) struct Expiring {
    pub handler: usize,
    pub address: usize,
    pub note: Note,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Route {
    Direct,
    /// From inside `ngx_rbtree_insert`, which goes on to look at the node's parent.
    Hook,
}

impl Timers {
    /// nginx's `ngx_event_add_timer`.
    #[inline(always)]
    pub fn arm(&'static self, event: Event, delay: Msec) {
        let (node, key) = (event.timer(), host().now().wrapping_add(delay));
        if is_traced(event) || !self.try_stand_in(event, key, delay) {
            return self.arm_otherwise(event, delay);
        }
        let armed = &self.counts.stand_ins_armed;
        armed.set(armed.get() + u64::from(node.key() == 0));
        node.set_key(key);
        event.set_timer_set(true);
    }

    /// The tree's `insert` function. The caller has set the key, and sets the flag.
    #[inline(always)]
    pub fn insert(&'static self, node: Node) {
        let delay = node.key().wrapping_sub(host().now());
        if !self.try_stand_in(node.event(), node.key(), delay) {
            return self.insert_otherwise(node, delay);
        }
        self.tree.link_nowhere(node);
        if cfg!(feature = "patched") {
            increment(&self.counts.stand_ins_armed);
            self.has_lazy_callers.set(true);
        }
    }

    /// nginx's `ngx_event_del_timer`.
    #[inline(always)]
    pub fn cancel(&'static self, event: Event) {
        if is_traced(event) {
            return self.cancel_traced(event);
        }
        event.set_timer_set(false);
        self.delete(event.timer());
    }

    /// `ngx_rbtree_delete` on the timer tree, in a patched nginx.
    #[inline(always)]
    pub fn delete(&'static self, node: Node) {
        if !self.try_delete(node) {
            self.delete_carefully(node);
        }
    }

    /// Says who the handler that is about to run works for.
    #[inline]
    pub fn handler_begins(&self, origin: Origin) {
        self.origin.set(origin);
        self.careful_armings.set(self.careful_per_handler.get());
    }

    /// Whether the running handler is a timer's.
    pub fn is_expiring(&self) -> bool {
        self.expiring.get().is_some()
    }

    /// Says that the handler of the timer that was last taken has returned.
    #[inline]
    pub fn expiry_ended(&self) {
        self.expiring.set(None);
    }

    #[inline(always)]
    fn try_stand_in(&self, event: Event, key: Msec, delay: Msec) -> bool {
        let node = event.timer();
        node.tag() == STAND_IN
            && self.with_stand_ins.get().owns(event.address())
            && delay.wrapping_sub(1) < MAX_USUAL_DELAY
            && !event.delayed()
            && (key as u32).wrapping_sub(node.tail().word) as i32 >= 0
            && self.journal.write(event.address(), key, delay)
    }

    #[inline(always)]
    fn try_list(&self, node: Node, delay: Msec) -> bool {
        let (event, now) = (node.event(), host().now());
        let is_plain = self.careful_armings.get() == 0
            && self.dying.get().is_none()
            && delay.wrapping_sub(1) < MAX_USUAL_DELAY
            && has_mark(node, Mark::None)
            && !event.delayed()
            && !self.with_stand_ins.get().owns(event.address())
            && self.expiring.get().is_none_or(|expiring| expiring.handler != event.handler());
        if !is_plain {
            return false;
        }
        let key = now.wrapping_add(self.journal.lead(now)).wrapping_add(delay);
        let Some(list) = self.timeouts.ready_list(key) else { return false };
        if !self.journal.write(event.address(), key, delay) {
            return false;
        }
        node.set_key(key);
        node.set_tail(self.origin.get().0);
        self.journal.has_listed.set(true);
        self.timeouts.lists.push_newest(list, node);
        increment(&self.counts.others_armed);
        true
    }

    #[inline(always)]
    fn try_delete(&self, node: Node) -> bool {
        if Note::of(node).kind == Kind::StandIn {
            if node.key() == 0 {
                return false;
            }
            node.set_key(0);
        } else if node.left() == self.listed_left.get() {
            // SAFETY: outside tree form, only a listed node has the sentinel for its `left`.
            unsafe { node.unlink() };
            node.clear();
        } else {
            return false;
        }
        increment(&self.counts.gone);
        true
    }

    #[inline(never)]
    fn arm_otherwise(&'static self, event: Event, delay: Msec) {
        let node = event.timer();
        if is_traced(event)
            || event.timer_set() && (is_lazy(event, delay) || !self.try_delete(node))
        {
            return self.arm_carefully(event, delay);
        }
        event.set_timer_set(true);
        if !self.try_list(node, delay) {
            self.file(node, delay, Route::Direct);
        }
    }

    #[inline(never)]
    fn insert_otherwise(&'static self, node: Node, delay: Msec) {
        if !self.try_list(node, delay) {
            self.file(node, delay, Route::Hook);
        }
    }

    /// With the lazy rule, and with stock's debug lines.
    #[inline(never)]
    fn arm_carefully(&'static self, event: Event, delay: Msec) {
        let (node, key) = (event.timer(), host().now().wrapping_add(delay));
        if event.timer_set() {
            let is_exempt = self.connections.get().owns(event.address())
                || self.connections.get().len() != 0 && has_mark(node, Mark::Timeout);
            if is_lazy(event, delay) && !is_exempt {
                debug!(
                    EVENT,
                    event.log(),
                    "event timer: {}, old: {}, new: {key}",
                    event.ident(),
                    node.key()
                );
                return;
            }
            self.cancel(event);
        }
        debug!(EVENT, event.log(), "event timer add: {}: {}:{key}", event.ident(), delay as isize);
        event.set_timer_set(true);
        self.file(node, delay, Route::Direct);
    }

    #[cold]
    fn cancel_traced(&'static self, event: Event) {
        trace_cancel(event);
        event.set_timer_set(false);
        self.delete(event.timer());
    }

    /// Arms a timer of any kind, with any delay, in any state of the store.
    #[inline(never)]
    fn file(&'static self, node: Node, delay: Msec, route: Route) {
        let event = node.event();
        if self.is_usual_timeout(event, delay) {
            return self.file_usual_timeout(event, delay, route);
        }
        self.file_carefully(node, delay, route);
    }

    fn is_usual_timeout(&self, event: Event, delay: Msec) -> bool {
        self.with_stand_ins.get().owns(event.address())
            && delay.wrapping_sub(1) < MAX_DELAY
            && !event.delayed()
            && !has_mark(event.timer(), Mark::Pacing)
    }

    /// For a connection's timeout whose stand-in may have to be filed.
    #[inline]
    fn file_usual_timeout(&'static self, event: Event, delay: Msec, route: Route) {
        let (node, mut key) = (event.timer(), host().now().wrapping_add(delay));
        if !self.journal.write(event.address(), key, delay) {
            key = self.catch_up().wrapping_add(delay);
            self.journal.write_checked(event.address(), key, delay);
        }
        node.set_key(key);
        self.file_stand_in(event, key);
        increment(&self.counts.stand_ins_armed);
        if route == Route::Hook {
            self.tree.link_nowhere(node);
            self.has_lazy_callers.set(true);
        }
    }

    #[inline(never)]
    fn file_carefully(&'static self, node: Node, delay: Msec, route: Route) {
        let event = node.event();
        if let Some(mistake) = self.reason_to_refuse(event) {
            self.mistakes.report(mistake, event.handler());
            // It looks like a stand-in's timer that is over, which nothing will follow.
            Note::stand_in(0).write(node);
            self.tree.link_nowhere(node);
            node.set_key(0);
            return event.set_timer_set(false);
        }
        if !self.is_tree()
            && before(host().now(), later(self.timeouts.cursor(), self.ticks.cursor()))
        {
            self.follow_clock_back();
        }
        let delay = self.bounded(delay as isize, event);
        if self.is_usual_timeout(event, delay as Msec) {
            return self.file_usual_timeout(event, delay as Msec, route);
        }
        let note = self.note_for(event, delay);
        let is_connections = self.connections.get().owns(event.address());

        // A timer that is armed from a reading of the clock never has to move. A connection's
        // gets a line all the same, so that the worker hears of it.
        let start = if delay > 0 || is_connections { self.catch_up() } else { 0 };
        let key = if delay > 0 { start } else { host().now() }.wrapping_add_signed(delay);
        node.set_key(key);
        if is_connections {
            self.journal.write_checked(event.address(), key, delay as Msec);
            self.has_lazy_callers.set(self.has_lazy_callers.get() || route == Route::Hook);
        }
        let is_timeout_of_connection = is_connections && note.kind == Kind::Timeout;
        increment(if is_timeout_of_connection {
            &self.counts.stand_ins_armed
        } else {
            &self.counts.others_armed
        });
        if let left @ 1..=EXACT_ARMINGS = self.careful_armings.get() {
            self.careful_armings.set(left - u32::from(delay > 0));
        }
        note.write(node);
        self.place(node, route);
        self.record(event);
    }

    /// Puts a timer whose key and note are set, and which has no stand-in, where it is to wait.
    pub(super) fn place(&'static self, node: Node, route: Route) {
        if self.is_tree() {
            if Note::of(node).kind == Kind::Tick && !before(host().now(), node.key()) {
                self.has_immediate_in_tree.set(true);
            }
            // SAFETY: the tree is reset with the store. An armed timer stays live.
            return unsafe { self.tree.insert(node, route == Route::Hook) };
        }
        let (note, due, now) = (Note::of(node), note::due(node), host().now());
        match note.kind {
            Kind::Tick if before(now, due) => self.ticks.insert(node, due),
            Kind::Tick => self.lines.push(Line::Immediate, node),
            _ if before(due, self.timeouts.cursor()) => self.lines.push(Line::Immediate, node),
            _ => self.timeouts.insert(node, due),
        }
    }

    /// Makes sure that an event's stand-in is filed no later than `due`.
    #[inline]
    pub(super) fn file_stand_in(&self, event: Event, due: Msec) {
        let (wheel, node) = (&self.stand_ins, event.timer());
        let stand_in = wheel.lists.of(event).expect("only a connection's event has a stand-in");
        let filed =
            wheel.lists.filed(stand_in).filter(|&filed| !before(due, filed)).unwrap_or_else(|| {
                let time =
                    later(wheel.cursor(), earlier(due, host().now().wrapping_add(MAX_USUAL_DELAY)));
                wheel.lists.remove(stand_in);
                wheel.lists.set_filed(stand_in, time);
                wheel.insert(stand_in, time);
                time
            });
        Note { span: due.wrapping_sub(node.key()) as u16, ..Note::stand_in(filed) }.write(node);
    }

    fn reason_to_refuse(&'static self, event: Event) -> Option<Mistake> {
        if self.form.get() == Form::Uninitialised {
            return Some(Mistake::ArmedBeforeInit);
        }
        self.check_unarmed(event);
        let holds_event =
            |pool: crate::nginx::Pool| pool.ranges().any(|range| range.contains(&event.address()));
        self.dying.get().is_some_and(holds_event).then_some(Mistake::ArmedInDyingPool)
    }

    fn bounded(&self, delay: isize, event: Event) -> isize {
        let limit = MAX_DELAY as isize;
        if delay < 0 {
            self.mistakes.report(Mistake::NegativeDelay, event.handler());
        } else if delay > limit {
            self.mistakes.report(Mistake::HugeDelay, event.handler());
        }
        delay.clamp(-limit, limit)
    }

    /// Decides whether a timer is a tick or a timeout.
    fn note_for(&self, event: Event, delay: isize) -> Note {
        let (node, origin) = (event.timer(), self.origin.get());
        let span = delay.clamp(0, Note::MAX_SPAN as isize) as u16;
        let is_marked_timeout = has_mark(node, Mark::Timeout);
        let mut note = Note {
            kind: Kind::Timeout,
            repeats: 0,
            is_for_datagram: origin.is_for_datagram() || is_marked_timeout,
            span,
            word: origin.0.word,
        };
        if let Some(last) = self.expiring.get().filter(|last| last.handler == event.handler()) {
            let was = last.note;
            if span == 0 {
                let count = if was.span == 0 && was.repeats != 0 { was.word } else { 0 };
                (note.repeats, note.word) = (1, count.wrapping_add(1));
            } else if !is_marked_timeout && !self.connections.get().owns(event.address()) {
                // A race that a loop starts has another event and another delay, and a retry
                // doubles its delay.
                let is_same = last.address == event.address() || span == was.span;
                let backs_off = was.repeats < Note::MAX_REPEATS && span >= 2 * was.span;
                if (delay as Msec) < MAX_TICK_DELAY && is_same && !backs_off {
                    note.repeats = (was.repeats + 1).min(Note::MAX_REPEATS);
                }
            }
        }
        let is_tick = delay <= 0
            || event.delayed()
            || has_mark(node, Mark::Pacing)
            || note.repeats == Note::MAX_REPEATS && self.is_scheduled.get();
        if is_tick && self.connections.get().len() != 0 {
            note.kind = Kind::Tick;
        }
        note
    }

    #[cold]
    #[inline(never)]
    fn delete_carefully(&'static self, node: Node) {
        if !self.check_armed(node.event()) {
            return node.clear();
        }
        let is_armed = if self.is_tree() {
            self.tree.contains(node)
        } else {
            Note::of(node).kind != Kind::StandIn && node.left() == self.tree.sentinel().address()
        };
        if !is_armed {
            self.mistakes.report(Mistake::NotArmed, node.event().handler());
            return node.clear();
        }
        // SAFETY: it has just been found in the tree, or in a list.
        unsafe { self.remove(node) };
    }

    /// Takes a timer out of the store.
    ///
    /// # Safety
    ///
    /// It is in the tree in tree form, and otherwise in a list.
    #[inline]
    pub(super) unsafe fn remove(&self, node: Node) {
        // SAFETY: the caller's promise.
        unsafe { if self.is_tree() { self.tree.delete(node) } else { node.unlink() } }
        node.clear();
        increment(&self.counts.gone);
        self.strike_out(node.event());
    }
}

/// Lets an armed timeout run `grace` milliseconds past its key.
///
/// Stock's inline code skips a re-arming that would move a deadline by under 300 ms, and the store
/// never hears of it. The key must stay as it is, for that code compares the next one with it.
pub fn extend(event: Event, grace: Msec) {
    let (node, grace) = (event.timer(), grace.min(Note::MAX_SPAN.into()) as u16);
    let note = Note::of(node);
    let (kind, span) = match note.kind {
        Kind::Tick => return,
        Kind::Timeout => (Kind::Extended, grace),
        kind => (kind, note.span.max(grace)),
    };
    Note { kind, span, ..note }.update(node);
}

/// Whether a new delay would move an armed timer by so little that nginx leaves it where it is.
#[inline(always)]
fn is_lazy(event: Event, delay: Msec) -> bool {
    let change = host().now().wrapping_add(delay).wrapping_sub(event.timer().key());
    (change as isize).unsigned_abs() < LAZY_DELAY
}

#[inline(always)]
fn is_traced(event: Event) -> bool {
    DEBUG && event.log().debugs(EVENT)
}

#[inline]
pub(super) fn trace_cancel(event: Event) {
    debug!(EVENT, event.log(), "event timer del: {}: {}", event.ident(), event.timer().key());
}
