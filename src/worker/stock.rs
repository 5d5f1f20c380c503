//! `evcore_scheduling stock`: an iteration in nginx's exact order.

use super::attachment::{BeforePoll, unlock_accept_mutex};
use super::follow_ups::drain;
use super::poll::{Polled, deliver};
use super::{Worker, nginx};
use crate::nginx::log::{EVENT, debug};
use crate::nginx::{Cycle, Event, INFINITE, Queue, host, sys};
use crate::observe::Cause;
use crate::timers::Origin;

impl Worker {
    #[inline(never)]
    pub(super) fn iterate_as_stock(&'static self, cycle: Cycle, before: BeforePoll) {
        let settings = self.settings.get();
        let timeout = if settings.timer_resolution { INFINITE } else { self.timers.find() };
        let (began, posted) = (host().now(), nginx().posted_events());

        // Any other method posts all that it finds, so that each handler can be watched.
        let earlier = self.take_all(posted);
        let polled = self.poll(cycle, timeout.min(before.limit), settings.epoll_events, false);
        let reported = self.take_all(posted);
        posted.append(earlier);

        let run = |event: Event| self.run_as_stock(cycle, event, Cause::of(event), &polled);
        let run_posted = |event: Event| self.run_as_stock(cycle, event, Cause::Posted, &polled);
        if !before.has_mutex && nginx().event_flags() & sys::NGX_USE_EPOLL_EVENT as usize != 0 {
            drain(cycle, reported, run);
        }
        posted.append(reported);
        self.spare_queues.borrow_mut().extend([earlier, reported]);

        let ready = self.ready.take();
        for report in (0..).map_while(|index| ready.get(index)) {
            deliver(cycle, report, |event| match (before.has_mutex, event.is_accept()) {
                (false, _) => run(event),
                (true, true) => nginx().posted_accept_events().post(event),
                (true, false) => posted.post(event),
            });
        }
        self.ready.set(ready);
        debug!(EVENT, cycle.log(), "timer delta: {}", host().now().wrapping_sub(began));

        drain(cycle, nginx().posted_accept_events(), run);
        unlock_accept_mutex();
        self.timers.expire(|due| _ = self.fire(due));
        drain(cycle, posted, run_posted);
        if let Some(delayed) = nginx().posted_delayed_events() {
            drain_delayed(cycle, delayed, !settings.is_module, run_posted);
        }
        if let Some(commit) = nginx().posted_commit() {
            drain(cycle, commit, run_posted);
        }
    }

    fn run_as_stock(&'static self, cycle: Cycle, event: Event, cause: Cause, polled: &Polled) {
        let index = self.connections.get().locate(event.address()).map(|(index, _)| index);
        let listener = index
            .and_then(|index| self.listeners.borrow().index_of(self.connections.get().get(index)));
        if let Some(listener) = listener.filter(|_| event.is_accept()) {
            return self.accept_as_stock(cycle, listener);
        }
        if let Some(index) = index.filter(|_| !event.is_write() && !event.is_accept()) {
            self.lag.note_input(index, index, polled.came.into_lag(polled.ended), self.now.get());
        }
        self.call(event, cause, Origin::new(index.map(|index| index as u32), false));
    }
}

/// OpenResty posts here with `delayed` set. The flag holds an event, and all behind it, back for
/// one iteration. An unpatched OpenResty goes on to clear the flags itself.
fn drain_delayed(cycle: Cycle, queue: Queue, clears_flags: bool, mut run: impl FnMut(Event)) {
    while let Some(event) = queue.front().filter(|event| !event.delayed()) {
        debug!(EVENT, cycle.log(), "delayed posted event {:016X}", event.address());
        queue.pop();
        run(event);
    }
    if clears_flags {
        queue.for_each(|event| {
            event.set_delayed(false);
            debug!(
                EVENT,
                cycle.log(),
                "skipping delayed posted event {:016X}, till next iteration",
                event.address()
            );
        });
    }
}
