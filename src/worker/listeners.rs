//! Listeners: how much to take from each.
//!
//! `multi_accept` is off in the worker's copy of the configuration, so each call of a listener's
//! handler takes one connection or one datagram, and the loop decides how many calls there are.

mod sharing;

use super::follow_ups::Turn;
use super::intake::Intake;
use super::{Work, Worker, nginx};
use crate::balance::bit_of;
use crate::nginx::{Connection, Cycle, Listener, Msec, earlier, host};
use crate::observe::Cause;
use crate::scheduler::{Lane, MS, Place, Poll, SLICE, STOCKS_BATCH, US, Verdict};
use crate::timers::Origin;

/// While timeouts wait for a datagram listener, it gets one part in this many of the worker's time
/// on top of what stock would give it.
const CATCHING_UP: u64 = 8;
/// How long a worker that ran out of descriptors asks the others to send it nothing.
const OUT_OF_DESCRIPTORS: u64 = 500 * MS;

struct State {
    listener: Listener,
    capacity: usize,
    /// What one connection or datagram has lately cost.
    cost: u64,
    /// While it is in the queue, the worker's count of turns when it joined.
    queued_at: Option<u64>,
    paused_until: Option<u64>,
    last_hand_over: Option<HandOver>,
    backlog: Option<Backlog>,
}

#[derive(Clone, Copy)]
struct HandOver {
    worker: usize,
    its_accepts: u64,
    at: u64,
    fruitless: u8,
}

/// A datagram listener that has not been seen empty since it was last reported.
#[derive(Clone, Copy)]
struct Backlog {
    /// Every datagram that came before this time has been read.
    read_until: Msec,
    /// A later time of which that will be true after so many more reads.
    goal: Option<(Msec, usize)>,
    reported_by: Poll,
}

pub struct Listeners {
    /// By their place in the configuration.
    states: Vec<Option<State>>,
    first_address: usize,
    has_datagrams: bool,
    paused: Vec<usize>,
    with_backlog: Vec<usize>,
    /// The time of the last poll that proved anything.
    polled_until: Msec,
    accepted_for: Option<Poll>,
    /// As the last listener's handler left it.
    errno: i32,
    out_of_descriptors_until: u64,
    is_leaving: bool,
}

impl Listeners {
    pub const fn new() -> Listeners {
        Listeners {
            states: Vec::new(),
            first_address: 0,
            has_datagrams: false,
            paused: Vec::new(),
            with_backlog: Vec::new(),
            polled_until: 0,
            accepted_for: None,
            errno: 0,
            out_of_descriptors_until: 0,
            is_leaving: false,
        }
    }

    /// The listener that a connection is, or came from. `None` for those that modules open.
    #[inline]
    pub fn index_of(&self, connection: Connection) -> Option<usize> {
        let index =
            connection.listener_address().wrapping_sub(self.first_address) / Listener::STRIDE;
        self.states.get(index)?.as_ref().map(|_| index)
    }

    #[inline]
    pub fn is_datagram_session(&self, connection: Connection) -> bool {
        let state = || self.states[self.index_of(connection)?].as_ref();
        self.has_datagrams && state().is_some_and(|state| state.listener.is_datagram())
    }

    #[inline]
    pub fn take_accepted_for(&mut self) -> Option<Poll> {
        self.accepted_for.take()
    }

    pub fn note_errno(&mut self) {
        self.errno = errno::errno().0;
    }

    fn state(&mut self, index: usize) -> &mut State {
        self.states[index].as_mut().expect("only a watched listener has an index")
    }
}

impl Worker {
    pub(super) fn start_listening(&self, cycle: Cycle) {
        let settings = self.settings.get();
        if let Some(number) = settings.slot.filter(|_| settings.prompt) {
            self.balance.join(number as usize, settings.process_slot, self.now.get());
        }
        let mut listeners = Listeners { polled_until: host().now(), ..Listeners::new() };
        for (index, listener) in cycle.watched_listeners().enumerate() {
            listeners.states.push(listener.map(|listener| State {
                listener,
                capacity: listener.capacity(),
                cost: US,
                queued_at: None,
                paused_until: None,
                last_hand_over: None,
                backlog: None,
            }));
            let Some(listener) = listener else { continue };
            listeners.first_address = listener.address() - index * Listener::STRIDE;
            listeners.has_datagrams |= listener.is_datagram();
            // The kernel is to wake a socket's owner if that is waiting, and else its neighbour.
            if self.balance.number().is_some()
                && listener.owner().is_some()
                && !listener.is_datagram()
            {
                nginx().watch_listener(listener.connection(), false);
                nginx().watch_listener(listener.connection(), true);
            }
        }
        self.listeners.replace(listeners);
    }

    pub(super) fn listener_reported(&self, cycle: Cycle, index: usize, intake: &Intake) {
        let mut listeners = self.listeners.borrow_mut();
        let read_until = listeners.polled_until;
        let state = listeners.state(index);
        if state.listener.is_datagram() {
            let reported_by = intake.poll;
            let fresh = Backlog { read_until, goal: None, reported_by };
            if state
                .backlog
                .replace(Backlog { reported_by, ..state.backlog.unwrap_or(fresh) })
                .is_none()
            {
                listeners.with_backlog.push(index);
            }
        }
        drop(listeners);
        self.queue_listener(cycle, index, intake.poll);
    }

    /// After all reports of a poll have been queued.
    #[inline]
    pub(super) fn listeners_polled(&self, cycle: Cycle, intake: &Intake) {
        if let Some(time) = intake.polled.time {
            let Listeners { states, with_backlog, polled_until, .. } =
                &mut *self.listeners.borrow_mut();
            *polled_until = time;
            with_backlog.retain(|&index| {
                let backlog = states[index].as_mut().map(|state| &mut state.backlog);
                backlog.is_some_and(|backlog| {
                    backlog.take_if(|backlog| backlog.reported_by != intake.poll).is_none()
                })
            });
        }
        if intake.polled.requests != 0 {
            self.give_turns_to(Some(cycle), |index, _| intake.polled.requests & bit_of(index) != 0);
        }
    }

    /// Up to when the datagrams have been read as well as all other input. When connections run
    /// short, holding on to sessions that have timed out would cost more than a false timeout does.
    pub(super) fn datagram_horizon(&self, cycle: Cycle, input: Msec) -> Msec {
        if self.free_connections(cycle) < self.settings.get().capacity / 4 {
            return input;
        }
        let listeners = self.listeners.borrow();
        let backlogs = listeners
            .with_backlog
            .iter()
            .filter_map(|&index| listeners.states[index].as_ref()?.backlog);
        backlogs.map(|backlog| backlog.read_until).fold(input, earlier)
    }

    /// Takes connections or datagrams for one turn.
    pub(super) fn serve_listener(
        &'static self,
        cycle: Cycle,
        index: usize,
        left: Option<u32>,
        place: &Place,
    ) -> bool {
        let (began, mut left) = (
            self.now.get(),
            left.map_or_else(|| self.allowance(index, place), |left| left as usize),
        );
        let listener = self.listeners.borrow_mut().state(index).listener;
        // A listener has a timer while nginx is out of descriptors.
        while left != 0
            && listener.is_open()
            && !listener.connection().read().timer_set()
            && self.should_take(cycle, index)
        {
            let (unit_began, new) = (self.now.get(), cycle.next_connection());
            let session = new
                .and_then(|new| self.connections.get().index_of(new))
                .filter(|_| !listener.is_datagram());
            let origin = Origin::new(session.map(|index| index as u32), listener.is_datagram());

            let took = self.take_one(cycle, listener, origin);
            if let Some(session) = session.filter(|_| took) {
                self.lag.note_accept(session, unit_began);
            }
            self.follow_up(cycle, Turn::in_queue(origin, unit_began, place));
            self.note_taken(index, took, self.now.get() - unit_began, place.poll);

            left = if took { left - 1 } else { 0 };
            if left != 0 && self.now.get() >= began + SLICE {
                let work = Work::Listener { index: index as u32, left: Some(left as u32) };
                let (verdict, cost) = (self.judge(cycle, index), self.now.get() - began);
                self.scheduler.borrow_mut().resume_series(work, place, cost, verdict);
                return true;
            }
        }
        self.listeners.borrow_mut().state(index).queued_at = None;
        if self.now.get() < self.listeners.borrow().out_of_descriptors_until {
            // The kernel has told no other worker of the connection that is left waiting.
            self.balance.set_can_accept(false);
            self.should_take(cycle, index);
        }
        true
    }

    pub(super) fn accept_as_stock(&'static self, cycle: Cycle, index: usize) {
        let listener = self.listeners.borrow_mut().state(index).listener;
        loop {
            let session =
                cycle.next_connection().and_then(|new| self.connections.get().index_of(new));
            let took = self.take_one(
                cycle,
                listener,
                Origin::new(session.map(|index| index as u32), false),
            );
            if !took || !self.settings.get().multi_accept || !listener.connection().read().active()
            {
                break;
            }
        }
    }

    /// Calls a listener's handler once. Returns whether it took anything.
    fn take_one(&'static self, cycle: Cycle, listener: Listener, origin: Origin) -> bool {
        let event = listener.connection().read();
        event.set_readable();
        errno::set_errno(errno::Errno(0));
        if listener.is_datagram() {
            self.call(event, Cause::Accept, origin);
            return self.listeners.borrow().errno != libc::EAGAIN;
        }
        // The handler says nothing, but it sets `ngx_accept_disabled` for each connection.
        const UNSET: isize = isize::MIN;
        let before = nginx().accept_disabled();
        nginx().set_accept_disabled(UNSET);
        self.call(event, Cause::Accept, origin);
        let mut listeners = self.listeners.borrow_mut();
        let is_out = matches!(listeners.errno, libc::EMFILE | libc::ENFILE) && !event.active();
        if is_out {
            listeners.out_of_descriptors_until = self.now.get() + OUT_OF_DESCRIPTORS;
        }
        if nginx().accept_disabled() == UNSET {
            nginx().set_accept_disabled(before);
            return false;
        }
        if !is_out {
            self.observer.record().accepts.add(1);
            self.balance.accepted(cycle.open_connections());
        }
        !is_out
    }

    /// How many to take in a turn. With `multi_accept off` stock takes one for each batch of events.
    fn allowance(&self, index: usize, place: &Place) -> usize {
        let mut listeners = self.listeners.borrow_mut();
        let state = listeners.state(index);
        let mut count =
            1 + (self.turns.get() - state.queued_at.unwrap_or(self.turns.get())) / STOCKS_BATCH;
        if let Some(backlog) = state.backlog.as_mut().filter(|_| self.timers.awaits_datagrams()) {
            backlog.goal.get_or_insert((host().now(), state.capacity));
            count += (self.now.get() - place.queued_at) / CATCHING_UP / state.cost;
        }
        if self.settings.get().multi_accept { state.capacity } else { count as usize }
    }

    fn note_taken(&self, index: usize, took: bool, cost: u64, poll: Poll) {
        let listeners = &mut *self.listeners.borrow_mut();
        let state = listeners.state(index);
        if took {
            // One call counts as no more than eight times the usual: it may have lost the CPU.
            state.cost = ((3 * state.cost + cost.min(8 * state.cost)) / 4).max(US);
        }
        if let Some(backlog) = &mut state.backlog {
            backlog.goal = backlog.goal.map(|(time, reads)| (time, reads - 1));
            if let Some((time, _)) = backlog.goal.take_if(|(_, reads)| *reads == 0) {
                backlog.read_until = time;
            }
        }
        if took
            && !state.listener.is_datagram()
            && listeners.accepted_for.is_none_or(|held| poll < held)
        {
            let polls = &mut self.scheduler.borrow_mut().polls;
            polls.hold(poll);
            listeners.accepted_for.replace(poll).into_iter().for_each(|later| polls.release(later));
        }
    }

    fn queue_listener(&self, cycle: Cycle, index: usize, poll: Poll) {
        let verdict = self.judge(cycle, index);
        self.queue_listener_as(index, verdict, poll);
    }

    fn queue_listener_as(&self, index: usize, verdict: Verdict, poll: Poll) {
        let mut listeners = self.listeners.borrow_mut();
        let queued_at = &mut listeners.state(index).queued_at;
        if queued_at.is_none() {
            *queued_at = Some(self.turns.get());
            let work = Work::Listener { index: index as u32, left: None };
            self.scheduler.borrow_mut().push(work, verdict, poll, self.now.get());
        }
    }

    /// Stock's slow accepting keeps an overloaded worker from running out of connections, and a
    /// storm of handshakes from its other clients. So a listener overtakes only while there is a
    /// connection to spare for all that waits in the queue, and while it brings no such storm.
    fn judge(&self, cycle: Cycle, index: usize) -> Verdict {
        let &mut State { cost, listener, .. } = self.listeners.borrow_mut().state(index);
        let (scheduler, settings) = (self.scheduler.borrow(), self.settings.get());
        let may_overtake = self.free_connections(cycle) > scheduler.len() + settings.capacity / 8
            && (settings.multi_accept || !scheduler.newcomers.are_flooding(listener.address()));
        if may_overtake { scheduler.crowd().judge(cost) } else { Verdict::new(Lane::Heavy, cost) }
    }

    fn free_connections(&self, cycle: Cycle) -> usize {
        self.settings.get().capacity.saturating_sub(cycle.open_connections())
    }
}
