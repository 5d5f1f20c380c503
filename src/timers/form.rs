//! Starting the store, and moving its timers between the wheels and the tree.

use super::arming::{EXACT_ARMINGS, Origin, Route};
use super::ledger::Ledger;
use super::lists::Lines;
use super::note::{self, Kind, Note};
use super::wheel::NEVER;
use super::{Form, Timers, increment};
use crate::nginx::log::{ERROR, log};
use crate::nginx::{ConnectionTable, Event, InsertHook, Msec, Node, Pool, host};

impl Timers {
    /// Goes back to how the process began, for a new host.
    pub fn attach(&self, hook: InsertHook) {
        self.tree.set_hook(hook);
        self.counts.gone.set(self.counts.gone.get() + self.armed());
        self.has_orphans.set(false);
        self.has_lazy_callers.set(false);
        self.is_scheduled.set(false);
        self.expiring.set(None);
        self.origin.set(Origin::NOBODY);
        self.ledger.take();
        self.connections.set(ConnectionTable::EMPTY);
        self.set_form(Form::Uninitialised);
    }

    /// Makes the tree lead to the store, so that even a timer that is armed too soon is heard of.
    pub fn hook_tree(&'static self) {
        self.tree.reset(host().now().wrapping_add(NEVER));
    }

    /// nginx's `ngx_event_timer_init`.
    ///
    /// As on stock, a second call forgets every timer without touching it, for its memory may be
    /// gone by now.
    pub fn init(&'static self) {
        if self.form.get() == Form::Uninitialised {
            self.set_form(Form::Wheel);
        } else if !self.tree.is_hooked() || self.armed() > 0 {
            match self.tree.is_hooked() {
                true => log!(
                    ERROR,
                    "evcore: timers initialised twice, {} armed timers dropped",
                    self.armed()
                ),
                false => log!(ERROR, "evcore: timers initialised twice, all armed timers dropped"),
            }
            self.has_orphans.set(true);
            self.set_form(Form::Tree);
        }
        self.ledger.borrow_mut().iter_mut().for_each(Ledger::clear);
        self.clear();
    }

    /// Starts the store where nginx's own `ngx_event_timer_init` has run, and takes over the
    /// timers that have been armed since.
    pub fn take_over(&'static self) {
        // SAFETY: nginx has initialised the tree, and it is only read here.
        let nodes: Vec<Node> = unsafe { self.tree.iter() }.collect();
        self.init();
        self.has_lazy_callers.set(true);
        for node in nodes {
            Note { kind: Kind::Timeout, ..Note::stand_in(0) }.write(node);
            self.restore(node);
        }
    }

    /// Applies the worker's settings. `connections` is empty for stock's order.
    pub fn configure(&'static self, connections: ConnectionTable, tree: bool, ledger: bool) {
        if self.form.get() == Form::Uninitialised {
            self.init();
        }
        self.ledger.replace(ledger.then(Ledger::new));
        self.connections.set(connections);
        self.refile_all(if tree || self.has_orphans.get() { Form::Tree } else { Form::Wheel }, 0);
    }

    /// Says that prompt scheduling calls the handlers from now on. The timers that were armed at
    /// start-up counted from a clock that is `lateness` milliseconds old.
    pub fn begin_scheduling(&'static self, lateness: Msec) {
        self.is_scheduled.set(true);
        self.refile_all(self.form.get(), lateness);
    }

    /// Moves every timer into the tree, where it and all later ones stay.
    pub fn move_to_tree(&'static self) {
        if self.form.get() == Form::Wheel {
            self.catch_up();
            self.journal.drop_lines();
            self.refile_all(Form::Tree, 0);
        }
    }

    /// The armed events; those with equal deadlines come in arming order. Nothing may be armed or
    /// cancelled while the iterator is used.
    pub fn events(&'static self) -> impl Iterator<Item = Event> {
        self.audit();
        let in_wheels = (self.form.get() == Form::Wheel).then(|| {
            let timeouts =
                self.timeouts.open_lists().flat_map(|list| self.timeouts.lists.walk(list, true));
            let ticks = self.ticks.open_lists().flat_map(|list| self.ticks.lists.walk(list, true));
            let lines = Lines::ALL.into_iter().flat_map(|line| self.lines.walk(line));
            timeouts.chain(ticks).chain(self.armed_with_stand_ins()).chain(lines)
        });
        // SAFETY: the tree is reset with the store, and the caller only reads it.
        let in_tree = self.is_tree().then(|| unsafe { self.tree.iter() });
        let nodes = in_wheels.into_iter().flatten().chain(in_tree.into_iter().flatten());
        nodes.map(Node::event).filter(|&event| event != self.tree.placeholder())
    }

    pub(super) fn armed_with_stand_ins(&self) -> impl Iterator<Item = Node> {
        self.with_filed_stand_ins().filter(|node| node.key() != 0)
    }

    fn with_filed_stand_ins(&self) -> impl Iterator<Item = Node> {
        let stand_ins = &self.stand_ins.lists;
        let filed = self.stand_ins.open_lists().flat_map(|list| stand_ins.in_list(list));
        filed
            .map(|stand_in| stand_ins.event(stand_in).timer())
            .filter(|&node| Note::of(node).kind == Kind::StandIn)
    }

    /// Names the pool whose cleanup handlers are running, and returns the one named before.
    #[inline]
    pub fn set_dying_pool(&self, pool: Option<Pool>) -> Option<Pool> {
        self.dying.replace(pool)
    }

    /// A program that hosts the timers may set its clock back.
    #[cold]
    pub(super) fn follow_clock_back(&'static self) {
        self.refile_all(Form::Wheel, 0);
    }

    /// Takes every timer out, and puts it back `lateness` milliseconds later in the given form.
    fn refile_all(&'static self, form: Form, lateness: Msec) {
        let nodes: Vec<Node> = self.events().map(Event::timer).collect();
        self.refile(nodes, form, lateness);
    }

    /// Starts again with only these timers, whose links are not followed.
    pub(super) fn refile(&'static self, nodes: Vec<Node>, form: Form, lateness: Msec) {
        // An event must not go on saying that its stand-in is filed.
        self.with_filed_stand_ins().for_each(note::part_from_stand_in);
        self.set_form(form);
        self.clear();
        self.ledger.borrow_mut().iter_mut().for_each(Ledger::clear);
        for node in nodes {
            if Note::of(node).kind != Kind::Tick || Note::of(node).span != 0 {
                node.set_key(node.key().wrapping_add(lateness));
            }
            Note::of(node).write(node);
            self.restore(node);
        }
    }

    /// Lets an armed timeout run longer than its note has room for, by moving its key. Returns
    /// false, and does nothing, for a tick or for `grace` that [`super::extend`] can give.
    #[inline]
    pub fn move_for_long_grace(&'static self, event: Event, grace: Msec) -> bool {
        let (node, key) = (event.timer(), event.timer().key());
        let is_long = grace > Note::MAX_SPAN.into() && Note::of(node).kind != Kind::Tick;
        if is_long {
            self.move_to(node, key.wrapping_add(grace), 0);
        }
        is_long
    }

    /// Takes an armed timer out, and puts it back with this key and this `span` in its note.
    #[cold]
    pub(super) fn move_to(&'static self, node: Node, key: Msec, span: u16) {
        self.delete(node);
        node.set_key(key);
        Note { span, ..Note::of(node) }.write(node);
        self.restore(node);
    }

    /// Puts back a timer that was armed before the store started again.
    fn restore(&'static self, node: Node) {
        let event = node.event();
        if Note::of(node).kind != Kind::Tick && self.with_stand_ins.get().owns(event.address()) {
            increment(&self.counts.stand_ins_armed);
            self.file_stand_in(event, note::due(node));
            self.tree.link_nowhere(node);
        } else {
            increment(&self.counts.others_armed);
            self.place(node, Route::Direct);
            self.record(event);
        }
    }

    /// Forgets every timer without touching it.
    fn clear(&'static self) {
        let now = host().now();
        self.counts.gone.set(self.counts.stand_ins_armed.get() + self.counts.others_armed.get());
        self.hook_tree();
        let sentinel = self.tree.sentinel();
        self.lines.reset(sentinel);
        self.timeouts.lists.prepare(sentinel);
        self.timeouts.reset(now);
        self.ticks.lists.prepare(sentinel);
        self.ticks.reset(now);
        self.stand_ins.open_lists().for_each(|list| self.stand_ins.lists.empty(list));
        self.stand_ins.reset(now);
        self.stand_ins.lists.prepare(self.with_stand_ins.get());
        self.last_upkeep.set(now);
        self.journal.clear(now);
        self.set_form(self.form.get());
    }

    /// Opens or shuts the short cuts to match.
    fn set_form(&self, form: Form) {
        self.form.set(form);
        let in_wheels = form == Form::Wheel;
        let is_plain = in_wheels && self.ledger.borrow().is_none();
        self.with_stand_ins.set(if in_wheels {
            self.connections.get()
        } else {
            ConnectionTable::EMPTY
        });
        self.listed_left.set(if is_plain { self.tree.sentinel().address() } else { 1 });
        self.careful_per_handler.set(match (is_plain, self.is_scheduled.get()) {
            (false, _) => u32::MAX,
            (true, true) => EXACT_ARMINGS,
            (true, false) => 0,
        });
        self.careful_armings.set(self.careful_per_handler.get());
    }
}
