//! Arming where no short cut applies: deciding what a timer is, and where it is to wait.

use super::arming::{EXACT_ARMINGS, MAX_USUAL_DELAY, Route};
use super::lists::Line;
use super::mistakes::Mistake;
use super::note::{self, Kind, Mark, Note, has_mark};
use super::{Form, Timers, increment};
use crate::nginx::{Event, Msec, Node, before, earlier, host, later};

/// The longest delay, some 8,900 years. It keeps any two keys comparable by their difference.
const MAX_DELAY: Msec = 1 << 48;
/// A timer that repeats is a tick only if its delay is shorter than this. Longer ones are
/// heartbeats, which watch for input.
const MAX_TICK_DELAY: Msec = 1000;

impl Timers {
    /// Arms a timer of any kind, with any delay, in any state of the store.
    #[inline(never)]
    pub(super) fn file(&'static self, node: Node, delay: Msec, route: Route) {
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
}
