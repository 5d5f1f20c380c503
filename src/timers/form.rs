//! Starting the store, and moving its timers between the wheel and the tree.

use super::arming::MAX_DELAY;
use super::{Form, Kind, LEDGER, Rules, Timers, kind};
use crate::nginx::log::{ERROR, log};
use crate::nginx::{DEBUG, Event, Msec, Node, Queue, before, host};

impl Timers {
    /// nginx's `ngx_event_timer_init`.
    ///
    /// As on stock, a second call forgets every timer without touching it, for its memory may be
    /// gone by now.
    pub fn init(&'static self) {
        if self.armed() > 0 {
            log!(ERROR, "evcore: timers initialised twice, {} armed timers dropped", self.armed());
            self.has_orphans.set(true);
            self.set_form(Form::Tree);
        } else if self.form.get() == Form::Uninitialised {
            self.set_form(Form::Wheel);
        }
        if DEBUG {
            LEDGER.borrow_mut().take_all();
        }
        self.clear();
    }

    /// Goes back to how the process began, for a new host.
    pub fn forget(&self) {
        self.added.set(self.removed.get());
        self.has_orphans.set(false);
        self.set_form(Form::Uninitialised);
    }

    /// Applies the worker's settings. Timers may be armed already.
    pub fn configure(&'static self, rules: Rules, tree: bool) {
        if self.form.get() == Form::Uninitialised {
            self.init();
        }
        if tree {
            self.move_to_tree();
        } else if self.is_tree() && self.armed() == 0 && !self.has_orphans.get() {
            self.set_form(Form::Wheel);
            self.clear();
        }
        self.rules.set(rules);
        self.update_plain_delays();
    }

    /// Moves every timer into the tree, where it and all later ones stay.
    pub fn move_to_tree(&'static self) {
        if self.form.get() == Form::Wheel {
            self.spill();
            self.set_form(Form::Tree);
        }
    }

    /// The armed events, in no order. Nothing may be armed or cancelled meanwhile.
    pub fn events(&'static self) -> impl Iterator<Item = Event> {
        self.audit();
        let lists = (self.form.get() == Form::Wheel).then(|| self.lists()).into_iter().flatten();
        let listed = lists.flat_map(Queue::iter).map(Node::from_link);
        self.tree.iter().chain(listed).map(Node::event)
    }

    /// Follows a host's clock that was set back, so that new timers still go to the wheel.
    #[cold]
    pub(super) fn rewind(&'static self, now: Msec) {
        self.spill();
        self.wheel.reset(now);
        self.set_time(now);
        for node in self.tree.iter().filter(|node| !before(node.key(), now)) {
            self.tree.take_out(node);
            self.place(node, false);
        }
    }

    /// Forgets every timer without touching it.
    pub(super) fn clear(&'static self) {
        self.added.set(self.removed.get());
        self.waiting.iter().for_each(|head| head.queue().reset());
        self.tree.reset();
        self.wheel.reset(host().now());
        self.set_time(host().now());
    }

    pub(super) fn set_form(&self, form: Form) {
        self.form.set(form);
        self.note_time();
        self.update_plain_delays();
    }

    #[inline(always)]
    pub(super) fn update_plain_delays(&self) {
        let plain = self.form.get() == Form::Wheel && self.dying.get().is_none();
        self.plain_delays.set(if plain { MAX_DELAY } else { 0 });
        match self.rules.get() {
            _ if !plain => self.ordinary.shut(),
            Rules { prompt: true, connections, .. } => {
                self.ordinary.open_but_for(connections.span())
            }
            _ => self.ordinary.open_but_for(0..0),
        }
    }

    fn spill(&'static self) {
        self.audit();
        self.wheel.forget_wake();
        // These were armed in the past, and so after any listed timer with the same deadline.
        for node in self.tree.iter() {
            self.tree.take_out(node);
            self.waiting(Kind::Immediate).push_back(node.link());
        }
        for list in self.lists() {
            for node in list.iter().map(Node::from_link) {
                kind::set_immediate(node, list == self.waiting(Kind::Immediate));
                self.tree.insert(node);
            }
            list.reset();
        }
    }

    /// Every list, such that timers with equal deadlines come in arming order.
    fn lists(&'static self) -> impl Iterator<Item = Queue> {
        let [sorted @ .., immediate] = Kind::ALL.map(|kind| self.waiting(kind));
        sorted.into_iter().chain(self.wheel.lists()).chain([immediate])
    }
}
