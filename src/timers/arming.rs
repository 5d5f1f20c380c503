//! Arming and cancelling.
//!
//! Both routes try the same two short cuts, which make no call: a connection's timeout whose
//! stand-in is filed early enough already, and a plain timer whose list is open. [`Timers::file`]
//! does everything else, and would do those two as well.

use super::mistakes::Mistake;
use super::note::{Kind, Mark, Note, has_mark};
use super::wheel::Lists;
use super::{Timers, increment};
use crate::nginx::log::{EVENT, debug};
use crate::nginx::{DEBUG, Event, Msec, Node, Tail, host, sys};

/// The longest for the short cuts, and the furthest ahead that a stand-in is filed: 12 days. It
/// keeps a key and that time comparable by their low 32 bits.
pub(super) const MAX_USUAL_DELAY: Msec = 1 << 30;
/// How many of a handler's armings of listed timers read the true clock.
pub(super) const EXACT_ARMINGS: u32 = 8;

const LAZY_DELAY: usize = sys::NGX_TIMER_LAZY_DELAY as usize;
const STAND_IN: u32 = Note::stand_in(0).tail().tag();

/// On whose behalf a handler runs. The timers that it arms inherit this.
#[derive(Clone, Copy)]
pub struct Origin(pub(super) Tail);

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
        self.with_stand_ins.get().owns(event.address())
            && node.tag() == STAND_IN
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
