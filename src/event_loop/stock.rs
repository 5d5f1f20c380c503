//! `evcore_scheduling stock`: an iteration in nginx's exact order.

use super::accept_mutex::{self, Attempt};
use super::{monitor, nginx, poll, posted, settings};
use crate::nginx::log::{EVENT, debug};
use crate::nginx::{Cycle, Event, INFINITE, Msec, host};
use crate::timers::TIMERS;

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
    poll_and_dispatch(cycle, timeout, attempt == Attempt::Locked);
    debug!(EVENT, cycle.log(), "timer delta: {}", host().now().wrapping_sub(began));

    posted::drain(cycle, nginx().posted_accept_events(), run_io);
    accept_mutex::unlock();
    TIMERS.expire(|due| _ = monitor::run_timer(due));
    posted::drain(cycle, nginx().posted_events(), run_posted);
    posted::drain_forks(cycle, run_posted);
}

fn poll_and_dispatch(cycle: Cycle, timeout: Msec, post: bool) {
    let room = nginx().epoll_events();
    if room == 0 {
        poll::by_method(cycle, timeout, post);
        return;
    }
    let mut list = poll::LIST.take();
    poll::epoll(cycle, &mut list, room, timeout);
    poll::for_each(&list, cycle.connections(), |ready| {
        poll::deliver(cycle, ready, |event| match (post, event.is_accept()) {
            (false, _) => run_io(event),
            (true, true) => event.post(nginx().posted_accept_events()),
            (true, false) => event.post(nginx().posted_events()),
        });
    });
    poll::LIST.set(list);
}

fn run_io(event: Event) {
    monitor::run_io(event);
}

fn run_posted(event: Event) {
    monitor::run_posted(event);
}
