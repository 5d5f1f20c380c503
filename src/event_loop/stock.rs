//! `evcore_scheduling stock`: an iteration in nginx's exact order.

use super::accept_mutex::{self, Attempt};
use super::{lag, monitor, nginx, poll, posted, settings};
use crate::nginx::log::{EVENT, debug};
use crate::nginx::{Cycle, INFINITE, Msec, host};
use crate::timers::TIMERS;

#[inline(never)]
pub fn iterate(cycle: Cycle) {
    let mut timeout = if settings().timer_resolution { INFINITE } else { TIMERS.find() };
    if posted::any_delayed(cycle) {
        timeout = 0;
    }
    let attempt = accept_mutex::before_poll(cycle, &mut timeout);
    if attempt == Attempt::Failed {
        return;
    }
    if !nginx().posted_next_events().is_empty() {
        posted::move_next(cycle);
        timeout = 0;
    }

    let began = host().now();
    let since = poll_and_dispatch(cycle, timeout, attempt == Attempt::Locked);
    debug!(EVENT, cycle.log(), "timer delta: {}", host().now().wrapping_sub(began));

    let run_posted = |event| {
        let connection = cycle.connections().connection_of(event);
        lag::set_waiting_since(connection.map_or(since, |c| lag::waiting_since(c, since)));
        monitor::run_posted(event);
    };
    posted::drain(cycle, nginx().posted_accept_events(), |event| _ = monitor::run_io(event));
    accept_mutex::unlock();
    TIMERS.expire(|due| _ = monitor::run_timer(due));
    posted::drain(cycle, nginx().posted_events(), run_posted);
    posted::drain_forks(cycle, run_posted);
}

/// Returns the earliest time at which the events can have come.
fn poll_and_dispatch(cycle: Cycle, timeout: Msec, post: bool) -> u64 {
    let room = nginx().epoll_events();
    if room == 0 {
        return poll::by_method(cycle, timeout, post).waiting_since;
    }
    let mut list = poll::LIST.take();
    let since = poll::epoll(cycle, &mut list, room, timeout).waiting_since;
    poll::for_each(&list, cycle.connections(), |ready| {
        lag::set_waiting_since(lag::waiting_since(ready.connection, since));
        poll::deliver(cycle, ready, |event| match (post, event.is_accept()) {
            (false, _) => _ = monitor::run_io(event),
            (true, true) => event.post(nginx().posted_accept_events()),
            (true, false) => event.post(nginx().posted_events()),
        });
    });
    poll::LIST.set(list);
    lag::set_waiting_since(since);
    since
}
