//! Taking the timers that are due.

use super::arming::{Expiring, MAX_USUAL_DELAY, Origin, trace_cancel};
use super::lists::Line;
use super::mistakes::Mistake;
use super::note::{self, Kind, Note};
use super::stand_ins::StandIn;
use super::wheel::{Lists, NEVER, UPKEEP_STEP};
use super::{Timers, increment};
use crate::nginx::{Event, Msec, Node, before, earlier, host, later};

/// After this many re-armings in a row with no delay, a timer is taken to do so without end.
const ENDLESS: u32 = 100_000;
/// In tree form, how many due timers that have to wait are stepped over for one that does not.
pub(super) const TREE_LOOKAHEAD: usize = 256;

/// A timer that has been taken out of the store, for its handler to be called at once.
pub struct Due {
    pub event: Event,
    pub deadline: Msec,
    pub origin: Origin,
    /// Whether an expiry that waits for no timer to be due should give up after this one.
    pub is_endless: bool,
}

/// Up to which deadline timeouts may fire.
#[derive(Clone, Copy)]
pub struct Horizons {
    /// All input that came before this time has been handled, datagrams aside.
    pub input: Msec,
    /// The same with datagrams. It is no later.
    pub datagrams: Msec,
    /// Up to here, timers other than connections' fire whatever input waits, or they would pile up.
    pub valve: Msec,
}

impl Horizons {
    pub fn all(time: Msec) -> Horizons {
        Horizons { input: time, datagrams: time, valve: time }
    }

    /// Before every timer that has not fired yet, if those up to about `time` have.
    pub fn none(time: Msec) -> Horizons {
        Horizons::all(time.wrapping_sub(NEVER / 2))
    }

    fn before(self, time: Msec) -> Horizons {
        let limit = |horizon| earlier(horizon, time.wrapping_sub(1));
        Horizons {
            input: limit(self.input),
            datagrams: limit(self.datagrams),
            valve: limit(self.valve),
        }
    }

    #[inline]
    fn for_timer(self, is_connections: bool, is_for_datagram: bool) -> Msec {
        let horizon = if is_for_datagram { self.datagrams } else { self.input };
        if is_connections { horizon } else { later(horizon, self.valve) }
    }
}

impl Timers {
    /// Whether any timer with no delay waits.
    #[inline]
    pub fn has_immediate(&self) -> bool {
        !self.lines.is_empty(Line::Immediate) || self.has_immediate_in_tree.get()
    }

    /// Sets apart the timers with no delay that wait now, for [`Timers::take_immediate`].
    pub fn begin_immediate(&self) {
        self.lines.begin_firing();
        self.has_immediate_in_tree.set(false);
    }

    /// The tree cannot set any apart. There, once it `is_late`, the rest are left to fire as ticks.
    pub fn take_immediate(&'static self, is_late: bool) -> Option<Due> {
        let node = if self.is_tree() {
            let is_immediate = |node| Note::of(node).kind == Kind::Tick && Note::of(node).span == 0;
            self.first_in_tree(host().now(), is_immediate).filter(|_| !is_late)
        } else {
            self.lines.first(Line::Firing)
        };
        self.take(node)
    }

    /// Makes ticks of the timers with no delay, so that they share the worker with other work.
    pub fn defer_immediate(&self) {
        self.has_immediate_in_tree.set(false);
        while let Some(node) = self.lines.first(Line::Immediate) {
            // SAFETY: it is in that list.
            unsafe { node.unlink() };
            self.ticks.insert(node, later(node.key(), self.ticks.cursor()));
        }
    }

    #[inline]
    pub fn is_tick_due(&self, now: Msec) -> bool {
        self.first_tick(now).is_some()
    }

    /// The same for a time that nginx's clock has not reached, so the wheel must not move to it.
    pub fn has_tick_by(&self, time: Msec) -> bool {
        if self.is_tree() {
            return self.first_tick(time).is_some();
        }
        self.ticks.may_be_due(time)
            && self.ticks.next_wake().is_some_and(|(_, node)| !before(time, node.key()))
    }

    /// The earliest tick, if its deadline is no later than `limit`.
    pub fn take_tick(&'static self, limit: Msec) -> Option<Due> {
        self.take(self.first_tick(limit))
    }

    /// False if [`Timers::take_timeout`] has nothing to do up to `limit`.
    #[inline]
    pub fn timeout_may_be_due(&self, limit: Msec) -> bool {
        self.stand_ins.may_be_due(limit)
            || self.timeouts.may_be_due(limit)
            || !self.lines.are_empty()
            || self.is_tree()
    }

    /// Whether a timeout waits for nothing but a datagram listener to be read.
    #[inline]
    pub fn awaits_datagrams(&self) -> bool {
        !self.lines.is_empty(Line::ConnectionsAwaitingDatagrams)
            || !self.lines.is_empty(Line::OthersAwaitingDatagrams)
            || self.awaits_datagrams_in_tree.get()
    }

    /// The earliest timeout that may fire. It also gives `None` after a step of upkeep, which is no
    /// reason to sleep: [`Timers::find`] says so. `is_datagram` is asked of a connection's index.
    #[inline]
    pub fn take_timeout(
        &'static self,
        mut horizons: Horizons,
        is_datagram: impl Fn(usize) -> bool,
    ) -> Option<Due> {
        // A timeout comes after any earlier tick.
        if let Some(tick) = self.ticks.first_due(later(horizons.input, horizons.valve)) {
            horizons = horizons.before(tick.key());
        }
        // The line that a timer must wait in, if the datagrams before its deadline are unread.
        let line_for = |node: Node| {
            if horizons.datagrams == horizons.input {
                return None;
            }
            let connection = self.connections.get().locate(node.event().address());
            let (line, is_for_datagram) = match connection {
                Some((index, _)) => (Line::ConnectionsAwaitingDatagrams, is_datagram(index)),
                None => (Line::OthersAwaitingDatagrams, Note::of(node).is_for_datagram),
            };
            before(horizons.for_timer(connection.is_some(), is_for_datagram), note::due(node))
                .then_some(line)
        };
        if self.is_tree() {
            return self.take_timeout_from_tree(horizons, |node| line_for(node).is_some());
        }

        for _ in 0..UPKEEP_STEP {
            let waited =
                if self.lines.are_empty() { None } else { self.first_done_waiting(horizons) };
            let listed = self.timeouts.first_due(horizons.for_timer(false, false));
            let other = earliest(waited, listed);
            let limit =
                other.map_or(horizons.input, |node| earlier(horizons.input, note::due(node)));

            if let Some(stand_in) = self.stand_ins.first_due(limit) {
                let Some(event) = self.refile_if_stale(stand_in) else { continue };
                self.stand_ins.lists.remove(stand_in);
                let node = event.timer();
                note::part_from_stand_in(node);
                let Some(line) = line_for(node) else {
                    let due = self.begin_expiry(event);
                    node.set_key(0);
                    increment(&self.counts.gone);
                    return Some(due);
                };
                self.lines.push(line, node);
                self.record(event);
                continue;
            }

            let node = other?;
            let has_new_grace = before(self.timeouts.cursor(), note::due(node));
            let line = line_for(node);
            if other == waited || !has_new_grace && line.is_none() {
                return self.take(other);
            }
            // SAFETY: it is in one of the wheel's lists.
            unsafe { node.unlink() };
            match line {
                Some(line) if !has_new_grace => self.lines.push(line, node),
                _ => self.timeouts.insert(node, note::due(node)),
            }
        }
        None
    }

    #[inline(never)]
    fn first_done_waiting(&'static self, horizons: Horizons) -> Option<Node> {
        let first = |line, is_connections| {
            // One that has been given grace while it waited must not hold up those behind it.
            while let Some(node) =
                self.lines.first(line).filter(|&node| before(host().now(), note::due(node)))
            {
                self.move_to(node, node.key(), Note::of(node).span);
            }
            let horizon = horizons.for_timer(is_connections, true);
            self.lines.first(line).filter(|&node| !before(horizon, note::due(node)))
        };
        earliest(
            first(Line::ConnectionsAwaitingDatagrams, true),
            first(Line::OthersAwaitingDatagrams, false),
        )
    }

    #[inline(never)]
    fn take_timeout_from_tree(
        &'static self,
        horizons: Horizons,
        awaits_datagrams: impl Fn(Node) -> bool,
    ) -> Option<Due> {
        self.awaits_datagrams_in_tree.set(false);
        self.take(self.first_in_tree(horizons.for_timer(false, false), |node| {
            let is_connections = self.connections.get().owns(node.event().address());
            let is_due = !before(horizons.for_timer(is_connections, false), note::due(node));
            let waits = is_due && Note::of(node).kind != Kind::Tick && awaits_datagrams(node);
            self.awaits_datagrams_in_tree.set(self.awaits_datagrams_in_tree.get() || waits);
            is_due && !waits
        }))
    }

    /// nginx's `ngx_event_expire_timers`: fires every timer that is due by nginx's clock, whatever
    /// its kind, by deadline and then in arming order.
    #[inline]
    pub fn expire(&'static self, fire: impl FnMut(Due)) {
        let now = host().now();
        if self.timeout_may_be_due(now) || self.ticks.may_be_due(now) {
            self.fire_all(fire);
        }
        // A handler may have moved the clock.
        self.upkeep(host().now(), host().now());
    }

    #[inline(never)]
    fn fire_all(&'static self, mut fire: impl FnMut(Due)) {
        self.check_journal();
        let outer = self.expiring.get();
        loop {
            let now = host().now();
            // Ticks and the immediate timers are in no wheel of timeouts.
            let overdue = (!self.lines.are_empty()).then(|| self.first_overdue(now)).flatten();
            let tick = self.ticks.first_due(now);
            let limit = overdue.map_or(now, Node::key);
            let due = self.take_timeout(Horizons::all(limit), |_| false).or_else(|| {
                let limit = tick.map_or(limit, |tick| earlier(limit, tick.key().wrapping_sub(1)));
                let is_unfinished =
                    self.stand_ins.may_be_due(limit) || self.timeouts.may_be_due(limit);
                if is_unfinished || self.recover_from_damage() {
                    None
                } else {
                    self.take(earliest(tick, overdue))
                }
            });
            match due {
                Some(due @ Due { is_endless, .. }) => {
                    fire(due);
                    if is_endless {
                        break;
                    }
                }
                None if self.stand_ins.may_be_due(now) || self.timeouts.may_be_due(now) => {}
                None => break,
            }
        }
        self.expiring.set(outer);
    }

    #[inline(never)]
    fn first_overdue(&self, now: Msec) -> Option<Node> {
        earliest(self.lines.first(Line::Firing), self.lines.first(Line::Immediate))
            .filter(|node| !before(now, node.key()))
    }

    /// Returns the stand-in's event if it is filed where it belongs. Otherwise files it there, or
    /// drops it.
    #[inline]
    pub(super) fn refile_if_stale(&self, stand_in: StandIn) -> Option<Event> {
        let stand_ins = &self.stand_ins.lists;
        let event = stand_ins.event(stand_in);
        let (node, filed) = (event.timer(), stand_ins.time_of(stand_in));
        if Note::of(node).kind == Kind::StandIn && node.key() != 0 {
            let due = note::due(node);
            // One that is too far off to be filed at its deadline moves only as its place nears.
            let is_too_far = || {
                due.wrapping_sub(host().now()) > MAX_USUAL_DELAY
                    && before(host().now().wrapping_add(MAX_USUAL_DELAY / 2), filed)
            };
            if !before(filed, due) || is_too_far() {
                return Some(event);
            }
            stand_ins.remove(stand_in);
            self.file_stand_in(event, due);
        } else {
            stand_ins.remove(stand_in);
            if Note::of(node).kind == Kind::StandIn {
                note::part_from_stand_in(node);
            }
        }
        None
    }

    #[inline]
    fn first_tick(&self, limit: Msec) -> Option<Node> {
        if self.is_tree() {
            return self.first_in_tree(limit, |node| Note::of(node).kind == Kind::Tick);
        }
        self.ticks.first_due(limit)
    }

    fn first_in_tree(&self, limit: Msec, is_wanted: impl Fn(Node) -> bool) -> Option<Node> {
        // SAFETY: the tree is reset with the store, and only read here.
        let nodes = unsafe { self.tree.iter() };
        nodes
            .take(TREE_LOOKAHEAD)
            .take_while(|node| !before(limit, node.key()))
            .find(|&node| is_wanted(node))
    }

    /// Takes a timer that has just been found in a list or in the tree.
    #[inline]
    fn take(&'static self, node: Option<Node>) -> Option<Due> {
        let node = node.filter(|&node| self.check_before_firing(node))?;
        node.prefetch_newer();
        let due = self.begin_expiry(node.event());
        // SAFETY: every caller has just found it there.
        unsafe { self.remove(node) };
        Some(due)
    }

    #[inline]
    fn begin_expiry(&self, event: Event) -> Due {
        let (node, handler) = (event.timer(), event.handler());
        let note = Note::of(node);
        trace_cancel(event);
        event.set_timer_set(false);
        event.set_timedout(true);
        self.expiring.set(Some(Expiring { handler, address: event.address(), note }));

        let repeats_at_once = note.kind != Kind::Extended && note.span == 0 && note.repeats != 0;
        let is_endless = repeats_at_once && note.word % ENDLESS == 0;
        if is_endless {
            self.mistakes.report(Mistake::EndlessRearming, handler);
        }
        let session = note.word.checked_sub(1).filter(|_| !repeats_at_once);
        Due {
            event,
            deadline: note::due(node),
            origin: Origin::new(session, note.is_for_datagram),
            is_endless,
        }
    }
}

/// `a` wins a tie.
#[inline]
fn earliest(a: Option<Node>, b: Option<Node>) -> Option<Node> {
    match (a, b) {
        (Some(first), Some(second)) if before(note::due(second), note::due(first)) => b,
        _ => a.or(b),
    }
}
