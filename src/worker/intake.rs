//! Queueing what a poll has reported, and serving a connection when its turn comes.

use libc::{EPOLLIN, EPOLLOUT};

use super::follow_ups::Turn;
use super::poll::{Arrival, Polled, deliver};
use super::{Work, Worker, nginx};
use crate::nginx::{Connection, Cycle, Event, Ready, before, host};
use crate::observe::Cause;
use crate::scheduler::{Place, Poll};
use crate::timers::Origin;

/// How many reports ahead a connection is loaded.
const LOOKAHEAD: usize = 8;

/// The poll whose reports are being queued.
pub struct Intake<'a> {
    pub polled: &'a Polled,
    pub poll: Poll,
    /// An earlier poll, if connections that it reported as waiting were accepted since the last.
    /// Their first input came before that one, so its timeouts wait for them.
    pub accepted_for: Option<Poll>,
}

impl Worker {
    #[inline]
    pub(super) fn take_in(&'static self, cycle: Cycle, polled: &Polled) {
        let poll = self.scheduler.borrow_mut().polls.add(polled.time);
        let intake =
            Intake { polled, poll, accepted_for: self.listeners.borrow_mut().take_accepted_for() };
        let (table, mut ready) = (self.connections.get(), self.ready.take());

        let mut at_once = 0;
        for position in 0..ready.len() {
            if let Some(index) =
                ready.get(position + LOOKAHEAD).and_then(|later| table.index_of(later.connection))
            {
                table.prefetch(index);
                self.sessions.borrow().prefetch(index);
            }
            if ready.get(position).is_some_and(|report| !self.enqueue(cycle, report, &intake)) {
                ready.swap(at_once, position);
                at_once += 1;
            }
        }
        let unqueued = (!polled.is_epoll).then(|| self.enqueue_posted(cycle, &intake));
        self.listeners_polled(cycle, &intake);
        if let Some(earlier) = intake.accepted_for {
            self.scheduler.borrow_mut().polls.release(earlier);
        }

        for report in (0..at_once).filter_map(|position| ready.get(position)) {
            let turn = Turn::outside_queue(Origin::NOBODY, self.now.get());
            deliver(cycle, report, |event| self.call(event, Cause::of(event), Origin::NOBODY));
            self.follow_up(cycle, turn);
        }
        self.ready.set(ready);
        if let Some(unqueued) = unqueued {
            nginx().posted_events().append(unqueued);
            self.spare_queues.borrow_mut().push(unqueued);
            self.follow_up(cycle, Turn::whole(self.now.get()));
        }
    }

    /// Queues a report, or returns false if it is to be delivered at once. Two kinds are: input on
    /// an idle upstream connection, so that nobody takes one that has been closed, and anything
    /// outside the table of connections, where there is nowhere to keep it.
    #[inline]
    fn enqueue(&self, cycle: Cycle, report: Ready, intake: &Intake) -> bool {
        let connection = report.connection;
        let Some(index) = self.connections.get().index_of(connection) else { return false };
        let (read, is_clients) = (connection.read(), connection.listener_address() != 0);
        if !is_clients && connection.is_idle() {
            return false;
        }
        if read.is_accept() {
            let listener = self.listeners.borrow().index_of(connection);
            if let Some(listener) = listener {
                self.listener_reported(cycle, listener, intake);
                return true;
            }
        }

        let (mut sessions, mut scheduler) =
            (self.sessions.borrow_mut(), self.scheduler.borrow_mut());
        let Some((ticket, is_first)) = sessions.add_report(index, report.events) else {
            return true;
        };
        let (crowd, now) = (scheduler.crowd(), intake.polled.ended);
        let (client, is_own) = sessions.client_for(index);
        let is_new = is_first && is_clients;
        if is_new {
            client
                .arrive((connection.listener_address(), read.handler()), &mut scheduler.newcomers);
        }
        let verdict = client.judge(is_own, crowd, &mut scheduler.newcomers, now);
        let poll = intake.accepted_for.filter(|_| is_new).unwrap_or(intake.poll);
        scheduler.push(
            Work::Report { index: index as u32, ticket, came: intake.polled.came },
            verdict,
            poll,
            now,
        );
        true
    }

    /// Queues the events that another method has posted. Returns those that are to run at once.
    #[inline(never)]
    fn enqueue_posted(&self, cycle: Cycle, intake: &Intake) -> crate::nginx::Queue {
        let (table, at_once) = (self.connections.get(), self.spare_queue());
        for queue in [nginx().posted_accept_events(), nginx().posted_events()] {
            while let Some(event) = queue.pop() {
                let report = table.locate(event.address()).map(|(index, is_write)| Ready {
                    connection: table.get(index),
                    instance: event.instance(),
                    events: if is_write { EPOLLOUT } else { EPOLLIN } as u32,
                });
                if !report.is_some_and(|report| self.enqueue(cycle, report, intake)) {
                    at_once.post(event);
                }
            }
        }
        at_once
    }

    /// Returns false if the connection has been closed since it was queued.
    #[inline]
    pub(super) fn serve_connection(
        &'static self,
        cycle: Cycle,
        index: usize,
        ticket: u32,
        came: Arrival,
        place: &Place,
    ) -> bool {
        let Some(events) = self.sessions.borrow_mut().take_report(index, ticket) else {
            return false;
        };
        let connection = self.connections.get().get(index);
        let (origin, began) = (self.origin_for(index, connection), self.now.get());
        if let Some(session) = origin.session().filter(|_| events & EPOLLIN as u32 != 0) {
            self.lag.note_input(session as usize, index, came.into_lag(place.queued_at), began);
        }
        let report = Ready { connection, instance: connection.read().instance(), events };
        deliver(cycle, report, |event| {
            let due = Some(event.timer().key())
                .filter(|&key| event.timer_set() && !before(host().now(), key));
            self.call(event, Cause::of(event), origin);
            if due.is_some_and(|key| !event.timer_set() || event.timer().key() != key) {
                self.observer.record().timeouts_met.add(1);
            }
        });
        self.follow_up(cycle, Turn::in_queue(origin, began, place));
        true
    }

    /// For whom an event's handler works: a connection's own event says so, and any other goes
    /// by where it came from.
    #[inline]
    pub(super) fn origin_of(&self, event: Event, inherited: Origin) -> Origin {
        let table = self.connections.get();
        match table.locate(event.address()) {
            Some((index, _)) if self.is_prompt() => self.origin_for(index, table.get(index)),
            Some((index, _)) => Origin::new(Some(index as u32), false),
            None => inherited,
        }
    }

    #[inline]
    fn origin_for(&self, index: usize, connection: Connection) -> Origin {
        let session = self.sessions.borrow_mut().session_of(index);
        Origin::new(Some(session as u32), self.listeners.borrow().is_datagram_session(connection))
    }
}
