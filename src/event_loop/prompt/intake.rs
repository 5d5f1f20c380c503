//! Polling, and telling new work from work in progress.

use std::cell::Cell;

use libc::{EPOLLIN, EPOLLOUT};

use super::backlog::{BACKLOG, Backlog};
use crate::event_loop::poll::{self, LOOKAHEAD, Poll};
use crate::event_loop::{lag, nginx, posted};
use crate::nginx::{Connection, Cycle, Event, Global, Msec, Ready, ReadyList};
use crate::timers::{Kind, TIMERS};

/// Room in the ready list for descriptors that are not connections, such as nginx's eventfds.
static SPARE_ROOM: Global<Cell<usize>> = Global(Cell::new(64));

/// A poll, and the work in progress that it brought.
pub struct Intake {
    pub poll: Poll,
    /// Events on connections that this worker opened, which new work gives rise to.
    pub replies: u64,
    /// Events of sessions that are under way whether or not new work is let in.
    pub others: u64,
}

/// Leaves the new work in the backlog, and the rest in `list` and the posted queue.
#[inline(always)]
pub fn poll(cycle: Cycle, list: &mut ReadyList, timeout: Msec) -> Intake {
    let mut intake = if nginx().epoll_events() == 0 {
        from_queues(cycle, list, timeout)
    } else {
        from_epoll(cycle, list, timeout)
    };
    if let Some(time) = intake.poll.time.filter(|&time| TIMERS.may_have_due(Kind::Timeout, time)) {
        BACKLOG.borrow_mut().push_polled(time);
    }
    if !nginx().posted_next_events().is_empty() {
        intake.others += posted::move_next(cycle) as u64;
    }
    intake
}

#[inline(always)]
fn from_epoll(cycle: Cycle, list: &mut ReadyList, timeout: Msec) -> Intake {
    let connections = cycle.connections();
    let room = connections.len() + SPARE_ROOM.get();
    let mut intake = Intake::new(poll::epoll(cycle, list, room, timeout));
    if list.len() == room {
        SPARE_ROOM.set(2 * SPARE_ROOM.get());
    }
    merge_accept_queue();
    TIMERS.sort_due();
    let mut backlog = BACKLOG.borrow_mut();
    // With no timer due and nothing else to do, a lone request has no need to queue.
    let is_alone = list.len() == 1 && backlog.is_empty() && TIMERS.is_quiet();
    if let Some(ready) =
        list.get(0).filter(|ready| is_alone && !ready.connection.read().is_accept())
    {
        *intake.tally(ready) += 1;
        return intake;
    }
    list.retain(2 * LOOKAHEAD, |ready, later| {
        if let Some(later) = later {
            connections.prefetch(later.connection);
        }
        !intake.sort(&mut backlog, ready)
    });
    intake
}

/// poll and select leave their events in the posted queues, from which the new work is taken.
#[inline(never)]
fn from_queues(cycle: Cycle, list: &mut ReadyList, timeout: Msec) -> Intake {
    list.retain(0, |_, _| false);
    let mut intake = Intake::new(poll::by_method(cycle, timeout, true));
    TIMERS.sort_due();
    if nginx().reports_are_bounded() {
        poll_for_the_rest(cycle);
    }
    let connections = cycle.connections();
    let mut backlog = BACKLOG.borrow_mut();
    merge_accept_queue();
    for event in nginx().posted_events().iter().map(Event::from_posted) {
        // An event that a handler posted need not be active, and the backlog would drop it.
        let is_input = event.active() && event.ready();
        let Some(connection) = connections.connection_of(event).filter(|_| is_input) else {
            intake.others += 1;
            continue;
        };
        let events = if event.is_write() { EPOLLOUT } else { EPOLLIN } as u32;
        if intake.sort(&mut backlog, Ready { connection, instance: event.instance(), events }) {
            event.unpost();
        }
    }
    intake
}

/// An epoll that a module has wrapped reports a list's worth, and a due timer must wait for all.
fn poll_for_the_rest(cycle: Cycle) {
    let count =
        || nginx().posted_events().iter().chain(nginx().posted_accept_events().iter()).count();
    let mut known = 0;
    while !TIMERS.is_quiet() && std::mem::replace(&mut known, count()) < known {
        poll::by_method(cycle, 0, true);
        TIMERS.sort_due();
    }
}

/// Makes one queue of two, with the accept queue first as on stock.
#[inline(always)]
fn merge_accept_queue() {
    if !nginx().posted_accept_events().is_empty() {
        nginx().posted_accept_events().append(nginx().posted_events());
        nginx().posted_events().append(nginx().posted_accept_events());
    }
}

impl Intake {
    fn new(poll: Poll) -> Intake {
        Intake { poll, replies: 0, others: 0 }
    }

    /// Queues a report and returns true if it is new work; otherwise counts it.
    #[inline(always)]
    fn sort(&mut self, backlog: &mut Backlog, ready: Ready) -> bool {
        let waiting_since = || lag::waiting_since(ready.connection, self.poll.waiting_since);
        if is_new_work(ready.connection) && backlog.push(ready, waiting_since()) {
            return true;
        }
        *self.tally(ready) += 1;
        false
    }

    #[inline(always)]
    fn tally(&mut self, ready: Ready) -> &mut u64 {
        if ready.connection.is_accepted() { &mut self.others } else { &mut self.replies }
    }
}

#[inline(always)]
fn is_new_work(connection: Connection) -> bool {
    connection.is_reusable() || connection.read().is_accept()
}
