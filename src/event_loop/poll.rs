//! Asking the kernel what is ready, and turning an epoll report into events.

use std::cell::Cell;

use libc::{EPOLLERR, EPOLLHUP, EPOLLIN, EPOLLOUT, EPOLLRDHUP};

use super::{clock, lag, linger, monitor, nginx, settings};
use crate::nginx::log::{ALERT, EVENT, INFO, debug};
use crate::nginx::{
    ConnectionTable, Cycle, Event, Global, INFINITE, Msec, Ready, ReadyList, host, sys,
};
use crate::timers::TIMERS;

/// How many reports ahead a connection is prefetched. What it points at is fetched one ahead.
pub const LOOKAHEAD: usize = 4;

/// What a poll proves about input that it did not report.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    /// There was none when it began.
    Complete,
    /// There was none when its timeout ended.
    TimedOut,
    /// Nothing: its list was full.
    CutShort,
    /// Nothing: after SIGCONT `epoll_wait` fails although input waits.
    Interrupted,
}

/// A poll that has returned.
#[derive(Clone, Copy)]
pub struct Poll {
    /// All input that came before this time has been reported.
    pub time: Option<Msec>,
    /// The earliest at which what it reported can have come, in nanoseconds.
    pub waiting_since: u64,
    /// What it cost, as far as that can be told from sleep.
    pub cost: u64,
}

/// An iteration takes the list out while it uses it, so one nested in a handler gets its own.
pub static LIST: Global<Cell<ReadyList>> = Global(Cell::new(ReadyList::new()));

/// `epoll_wait` for up to `room` reports, with stock's clock update and log lines.
#[inline(always)]
pub fn epoll(cycle: Cycle, list: &mut ReadyList, room: usize, timeout: Msec) -> Poll {
    let (timeout, began) = (bounded(timeout), host().now());
    debug!(EVENT, cycle.log(), "epoll timer: {}", timeout as isize);
    let (result, took) = monitor::idle(|| nginx().epoll_wait(list, room, timeout));

    let alarm = nginx().event_timer_alarm() != 0;
    if settings().prompt {
        clock::update_nginx();
    } else if alarm || !settings().timer_resolution {
        nginx().time_update();
    }

    let outcome = match result {
        Err(libc::EINTR) if alarm => {
            nginx().clear_timer_alarm();
            Outcome::Interrupted
        }
        Err(errno) => {
            let level = if errno == libc::EINTR { INFO } else { ALERT };
            cycle.log().write(level, errno, format_args!("epoll_wait() failed"));
            Outcome::Interrupted
        }
        Ok(()) if list.len() == room => Outcome::CutShort,
        Ok(()) if list.len() > 0 => Outcome::Complete,
        Ok(()) if timeout != INFINITE => Outcome::TimedOut,
        Ok(()) => {
            cycle.log().write(
                ALERT,
                0,
                format_args!("epoll_wait() returned no events without timeout"),
            );
            Outcome::Interrupted
        }
    };
    conclude(cycle, outcome, list.len(), began, timeout, took)
}

/// Any other event method. poll and select always post what they find.
pub fn by_method(cycle: Cycle, timeout: Msec, post: bool) -> Poll {
    let (timeout, began) = (bounded(timeout), host().now());
    let update_time = if settings().timer_resolution { 0 } else { sys::NGX_UPDATE_TIME };
    let flags = update_time | if post { sys::NGX_POST_EVENTS } else { 0 };
    let (ok, took) = monitor::idle(|| nginx().process_events(cycle, timeout, flags));

    let reported =
        !nginx().posted_events().is_empty() || !nginx().posted_accept_events().is_empty();
    let outcome = if !ok {
        Outcome::Interrupted
    } else if reported || timeout == 0 {
        Outcome::Complete
    } else if settings().timer_resolution {
        // The alarm's EINTR is returned as success.
        Outcome::Interrupted
    } else if took >= (timeout as u64).saturating_mul(clock::MS) {
        Outcome::TimedOut
    } else {
        Outcome::Complete
    };
    conclude(cycle, outcome, 0, began, timeout, took)
}

/// The kernel takes an `int`, and reads a negative one as for ever.
#[inline(always)]
fn bounded(timeout: Msec) -> Msec {
    match linger::limit(timeout) {
        INFINITE => INFINITE,
        timeout => timeout.min(i32::MAX as Msec),
    }
}

#[inline(always)]
fn conclude(
    cycle: Cycle,
    outcome: Outcome,
    reports: usize,
    began: Msec,
    timeout: Msec,
    took: u64,
) -> Poll {
    TIMERS.note_time();
    let now = host().now();
    let time = match outcome {
        Outcome::Complete => Some(began),
        // Under `timer_resolution` nginx's clock may not have got that far.
        Outcome::TimedOut => Some(began.wrapping_add(timeout.min(now.wrapping_sub(began)))),
        Outcome::CutShort | Outcome::Interrupted => None,
    };
    let waiting_since = lag::polled(cycle, outcome, reports, timeout, took);
    Poll { time, waiting_since, cost: if timeout == 0 { took } else { 0 } }
}

/// Calls `handle` for each report, with the next ones on their way into the cache.
#[inline(always)]
pub fn for_each(list: &ReadyList, connections: ConnectionTable, mut handle: impl FnMut(Ready)) {
    for (index, ready) in (0..).map_while(|index| Some((index, list.get(index)?))) {
        if let Some(later) = list.get(index + LOOKAHEAD) {
            connections.prefetch(later.connection);
        }
        if let Some(next) = list.get(index + 1) {
            next.connection.prefetch_session();
        }
        handle(ready);
    }
}

/// Makes stock's checks on a report, and passes its read event and then its write event to `run`.
#[inline(always)]
pub fn deliver(cycle: Cycle, ready: Ready, mut run: impl FnMut(Event)) {
    let Ready { connection, instance, events } = ready;
    let mut events = events as i32;
    let is_stale = |event: Event| {
        let stale = connection.is_stale(event, instance);
        if stale {
            debug!(EVENT, cycle.log(), "epoll: stale event {:016X}", connection.address());
        }
        stale
    };

    let read = connection.read();
    if is_stale(read) {
        return;
    }
    let data = connection.address() | usize::from(instance);
    debug!(EVENT, cycle.log(), "epoll: fd:{} ev:{events:04X} d:{data:016X}", connection.fd());
    if events & (EPOLLERR | EPOLLHUP) != 0 {
        debug!(EVENT, cycle.log(), "epoll_wait() error on fd:{} ev:{events:04X}", connection.fd());
        // So that whichever handler is active finds the error.
        events |= EPOLLIN | EPOLLOUT;
    }

    if events & EPOLLIN != 0 && read.active() {
        if events & EPOLLRDHUP != 0 {
            read.set_pending_eof(true);
        }
        read.set_readable();
        run(read);
    }

    if events & EPOLLOUT != 0 {
        let write = connection.write();
        if write.active() && !is_stale(write) {
            write.set_ready(true);
            if cfg!(ngx_threads) {
                write.set_complete(true);
            }
            run(write);
        }
    }
}
