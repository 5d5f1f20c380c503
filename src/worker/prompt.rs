//! An iteration under prompt scheduling.

use super::attachment::{BeforePoll, unlock_accept_mutex};
use super::follow_ups::Turn;
use super::{Work, Worker, nginx};
use crate::nginx::{Cycle, Msec, before, host, later};
use crate::scheduler::{Lane, Place, SLICE, Timers as Kind};
use crate::timers::{Due, Horizons, Origin};

/// How many turns ahead a connection is loaded. What it points at is loaded one ahead.
const LOOKAHEAD: usize = 3;

impl Worker {
    #[inline]
    pub(super) fn iterate_promptly(&'static self, cycle: Cycle, before: BeforePoll) {
        // Whatever nginx or a module has posted from outside the loop.
        self.follow_up(cycle, Turn::outside_queue(Origin::NOBODY, self.now.get()));

        let timeout = self.poll_timeout(cycle).min(before.limit);
        let polled =
            self.poll(cycle, timeout, self.connections.get().len() + Worker::SPARE_REPORTS, true);
        // Handlers may block, so none runs under the mutex. Accepting needs no lock.
        if before.has_mutex {
            unlock_accept_mutex();
        }
        self.take_in(cycle, &polled);
        // What is delivered at once, such as a thread pool's results, gets half of the worker.
        let slice = polled.slice.max(self.now.get() - polled.ended);

        self.fire_ticks(cycle);
        self.run_queue(cycle, slice);
        self.fire_gathered(cycle);
        self.fire_timeouts(cycle);

        self.go_on_quitting();
    }

    #[inline]
    fn poll_timeout(&'static self, cycle: Cycle) -> Msec {
        self.notice_quit();
        let until_listening = self.resume_listeners(cycle);
        if self.scheduler.borrow().len() != 0 || self.quit_after.get().is_some() {
            return 0;
        }
        self.timers.find().min(until_listening)
    }

    /// Ticks come right after the poll, so that none takes an upstream that has been closed.
    #[inline]
    fn fire_ticks(&'static self, cycle: Cycle) {
        let end = self.now.get() + SLICE;
        while self.timers.is_tick_due(host().now()) {
            let may_fire = self.now.get() < end && self.scheduler.borrow().may_fire(Kind::Ticks);
            let Some(due) =
                self.timers.take_tick(if may_fire { host().now() } else { self.valve_time.get() })
            else {
                break;
            };
            self.fire_with_follow_ups(cycle, due, Kind::Ticks);
        }
    }

    /// Takes turns until it is time to poll or a tick is due: at least one, unless timeouts are owed.
    #[inline]
    fn run_queue(&'static self, cycle: Cycle, slice: u64) {
        let (start, mut checked) = (self.now.get(), host().now());
        while let Some((work, place)) = self.next_turn() {
            let (began, armed) = (self.now.get(), self.timers.others_armed());
            let has_run = match work {
                Work::Report { index, ticket, came } => {
                    self.serve_connection(cycle, index as usize, ticket, came, &place)
                }
                Work::Listener { index, left } => {
                    self.serve_listener(cycle, index as usize, left, &place)
                }
                Work::Posted(batch) => self.serve_batch(cycle, batch, &place),
            };
            self.turns.set(self.turns.get() + 1);
            let (mut scheduler, now) = (self.scheduler.borrow_mut(), self.now.get());
            scheduler.done(&place, has_run.then_some(now - began));
            scheduler.armed(self.timers.others_armed() - armed);

            let is_report = matches!(work, Work::Report { .. });
            if now >= start + slice && (!is_report || place.is_worth_polling_after(start, now)) {
                break;
            }
            if std::mem::replace(&mut checked, host().now()) != checked
                && self.timers.is_tick_due(checked)
                && scheduler.may_fire(Kind::Ticks)
            {
                break;
            }
        }
    }

    #[inline]
    fn next_turn(&self) -> Option<(Work, Place)> {
        let (mut scheduler, now) = (self.scheduler.borrow_mut(), self.now.get());
        let (work, place) = scheduler.pop(now)?;
        if place.queued_at != 0 {
            let record = self.observer.record();
            let waits = if place.verdict.lane == Lane::Light {
                &record.light_wait
            } else {
                &record.heavy_wait
            };
            waits.observe(now.saturating_sub(place.queued_at));
        }
        let table = self.connections.get();
        if let Some(&Work::Report { index, .. }) = scheduler.peek(0) {
            table.get(index as usize).prefetch_session();
        }
        if let Some(&Work::Report { index, .. }) = scheduler.peek(LOOKAHEAD) {
            table.prefetch(index as usize);
            self.sessions.borrow().prefetch(index as usize);
        }
        Some((work, place))
    }

    #[inline]
    fn fire_timeouts(&'static self, cycle: Cycle) {
        let input = self.scheduler.borrow_mut().polls.horizon();
        let opened = self.valve.borrow_mut().update(
            host().now(),
            self.turns.get(),
            self.timers.others_armed(),
        );
        let valve = opened.unwrap_or(self.valve_time.get());
        self.valve_time.set(valve);

        let any_left = self.timers.timeout_may_be_due(later(input, valve))
            && !self.fire_slice_of_timeouts(cycle, input, valve);
        self.scheduler.borrow_mut().timeouts_left_over(any_left);
        self.timers.upkeep(input, host().now());
    }

    /// Returns whether it has fired all that are due.
    #[inline]
    fn fire_slice_of_timeouts(&'static self, cycle: Cycle, input: Msec, valve: Msec) -> bool {
        let horizons = Horizons { input, datagrams: self.datagram_horizon(cycle, input), valve };
        let only_the_valve = Horizons { valve, ..Horizons::none(input) };
        let is_datagram =
            |index| self.listeners.borrow().is_datagram_session(self.connections.get().get(index));
        let end = self.now.get() + SLICE;
        loop {
            let may_fire = self.now.get() < end && self.scheduler.borrow().may_fire(Kind::Timeouts);
            let limits = if may_fire { horizons } else { only_the_valve };
            let Some(due) = self.timers.take_timeout(limits, is_datagram) else { return may_fire };
            self.fire_with_follow_ups(cycle, due, Kind::Timeouts);
        }
    }

    fn fire_with_follow_ups(&'static self, cycle: Cycle, due: Due, kind: Kind) {
        let began = self.now.get();
        // Later timeouts wait for all that a timer posts. The back of the queue holds only those
        // of the latest poll, so what a timeout or a late tick posts runs whole.
        let may_defer = matches!(kind, Kind::Ticks)
            && !before(due.deadline, self.scheduler.borrow().polls.before_latest());
        let origin = self.fire(due);
        self.follow_up(cycle, Turn { may_defer, ..Turn::outside_queue(origin, began) });
        self.scheduler.borrow_mut().fired(kind, self.now.get() - began);
    }

    /// nginx closes idle connections as it begins to shut down, so it is not told to quit until
    /// the requests that have been reported are served.
    #[inline]
    fn notice_quit(&'static self) {
        if nginx().take_quit() && self.quit_after.get().is_none() {
            self.stop_sharing_listeners();
            self.quit_after.set(Some(self.scheduler.borrow_mut().polls.latest()));
        }
    }

    #[inline]
    fn go_on_quitting(&'static self) {
        self.notice_quit();
        if self.quit_after.get().is_some_and(|poll| self.scheduler.borrow().polls.has_passed(poll))
        {
            self.quit_after.set(None);
            self.quit();
        }
        // The worker exits once no timer holds it, which work in the queue must do as well.
        if self.timers.is_tree() {
            self.timers.tree().placeholder().set_cancelable(self.scheduler.borrow().len() == 0);
        }
    }
}
