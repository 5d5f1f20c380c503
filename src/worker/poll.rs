//! Asking the kernel what is ready, and turning a report into events.

use std::cell::Cell;

use libc::{EPOLLERR, EPOLLHUP, EPOLLIN, EPOLLOUT, EPOLLRDHUP};

use super::{Worker, nginx};
use crate::nginx::log::{ALERT, EVENT, INFO, debug};
use crate::nginx::{Cycle, Event, INFINITE, Msec, Ready, host, sys};
use crate::observe::Window;
use crate::scheduler::{MS, SLICE};

/// poll and select cost as much as there are connections, so a slice is at least this many times
/// as long as one of them takes.
const SLICE_PER_POLL: u64 = 64;

/// What a poll proves about input that it did not report.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Outcome {
    /// There was none when it began.
    Complete,
    /// There was none when its timeout ended.
    TimedOut,
    /// Nothing. Its list was full, or it failed: after SIGCONT it does although input waits.
    Inconclusive,
}

/// The earliest at which reported input can have come.
#[derive(Clone, Copy)]
pub struct Arrival {
    since: u64,
    /// Whether the poll could sleep, so that the input most likely came just as it ended.
    was_awaited: bool,
}

impl Arrival {
    pub fn into_lag(self, reported: u64) -> Window {
        Window { since: self.since, was_awaited: self.was_awaited, reported }
    }
}

/// A poll that has returned. epoll's reports are in the worker's list. Any other method has
/// posted its events.
pub struct Polled {
    /// All input that came before this time has been reported.
    pub time: Option<Msec>,
    pub came: Arrival,
    pub ended: u64,
    /// How long to work before the next.
    pub slice: u64,
    /// The listeners that other workers have asked this one to take from.
    pub requests: u64,
    pub is_epoll: bool,
}

pub struct Polling {
    /// When the last poll that proved anything began.
    last_complete: Cell<u64>,
}

impl Polling {
    pub const fn new() -> Polling {
        Polling { last_complete: Cell::new(0) }
    }

    pub fn start(&self, now: u64) {
        self.last_complete.set(now);
    }
}

impl Worker {
    /// Room for the descriptors that are outside the table of connections.
    pub(super) const SPARE_REPORTS: usize = 64;

    #[inline]
    pub(super) fn poll(
        &'static self,
        cycle: Cycle,
        timeout: Msec,
        room: usize,
        is_prompt: bool,
    ) -> Polled {
        let timeout =
            if nginx().exiting() == 0 { timeout } else { timeout.min(self.until_lingering_line()) };
        // The kernel takes an `int`, and reads a negative one as for ever.
        let timeout = if timeout == INFINITE { timeout } else { timeout.min(i32::MAX as Msec) };
        let (began, began_msec) = (self.now.get(), host().now());
        self.observer.poll_begins(timeout, began);
        self.balance.poll_begins(cycle.open_connections(), began);

        let is_epoll = nginx().is_plain_epoll();
        let outcome = if is_epoll {
            self.epoll(cycle, timeout, room)
        } else {
            self.poll_by_method(cycle, timeout)
        };

        let ended = self.now.get();
        self.observer.poll_ended(ended);
        let requests = self.balance.poll_ended(ended - began, ended);
        if is_prompt {
            self.update_nginx_clock();
        }
        let came = Arrival { since: self.polling.last_complete.get(), was_awaited: timeout != 0 };
        if outcome != Outcome::Inconclusive {
            self.polling.last_complete.set(if timeout == 0 { began } else { ended });
        }
        let time = match outcome {
            Outcome::Complete => Some(began_msec),
            Outcome::TimedOut => {
                Some(began_msec.wrapping_add(timeout.min(host().now().wrapping_sub(began_msec))))
            }
            Outcome::Inconclusive => None,
        };
        let slice = if is_epoll || timeout != 0 {
            SLICE
        } else {
            SLICE.max(SLICE_PER_POLL * (ended - began))
        };
        Polled { time, came, ended, slice, requests, is_epoll }
    }

    /// `epoll_wait`, with stock's clock update and log lines.
    #[inline]
    fn epoll(&self, cycle: Cycle, timeout: Msec, room: usize) -> Outcome {
        debug!(EVENT, cycle.log(), "epoll timer: {}", timeout as isize);
        let mut list = self.ready.take();
        let result = nginx().epoll_wait(&mut list, room, timeout);
        let reports = list.len();
        self.ready.set(list);
        self.read_clock();

        let (alarm, settings) = (nginx().event_timer_alarm() != 0, self.settings.get());
        if !settings.prompt && (alarm || !settings.timer_resolution) {
            nginx().time_update();
        }
        match result {
            Ok(()) if reports == room => {}
            Ok(()) if reports > 0 => return Outcome::Complete,
            Ok(()) if timeout != INFINITE => return Outcome::TimedOut,
            Ok(()) => cycle.log().write(
                ALERT,
                0,
                format_args!("epoll_wait() returned no events without timeout"),
            ),
            Err(libc::EINTR) if alarm => nginx().clear_timer_alarm(),
            Err(errno) => {
                let level = if errno == libc::EINTR { INFO } else { ALERT };
                cycle.log().write(level, errno, format_args!("epoll_wait() failed"));
            }
        }
        Outcome::Inconclusive
    }

    /// poll, select, or an epoll that a module has wrapped or a fork has changed.
    #[inline(never)]
    fn poll_by_method(&self, cycle: Cycle, timeout: Msec) -> Outcome {
        let (settings, began) = (self.settings.get(), self.now.get());
        let update_time = if settings.timer_resolution { 0 } else { sys::NGX_UPDATE_TIME };
        self.ready.take();
        let is_ok = nginx().process_events(cycle, timeout, update_time | sys::NGX_POST_EVENTS);
        let took = self.read_clock() - began;

        let mut reports = 0;
        for queue in [nginx().posted_accept_events(), nginx().posted_events()] {
            queue.for_each(|_| reports += 1);
        }
        let is_bounded = nginx().event_flags() & sys::NGX_USE_EPOLL_EVENT as usize != 0;
        match reports {
            _ if !is_ok || is_bounded && reports >= settings.epoll_events => Outcome::Inconclusive,
            1.. => Outcome::Complete,
            _ if timeout == 0 => Outcome::Complete,
            // The alarm's EINTR is returned as success.
            _ if settings.timer_resolution => Outcome::Inconclusive,
            _ if took / MS >= timeout as u64 => Outcome::TimedOut,
            _ => Outcome::Complete,
        }
    }

    #[cold]
    fn until_lingering_line(&'static self) -> Msec {
        self.linger.until_next_line(self.now.get(), || self.timers.events())
    }
}

/// Makes stock's checks on a report, and passes its read event and then its write event to `run`.
#[inline]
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
        if let Some(write) = connection.write().filter(|&write| write.active() && !is_stale(write))
        {
            write.set_ready(true);
            if cfg!(ngx_threads) {
                write.set_complete(true);
            }
            run(write);
        }
    }
}
