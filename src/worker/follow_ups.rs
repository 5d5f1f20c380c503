//! What a handler leaves to be done after it: posted events, and timers with no delay.
//!
//! Events for now run straight after the handler, as part of its turn. Those for the next iteration
//! go to the back of the queue, since on stock they would wait for a whole batch of events. Timers
//! may gather over a few turns, but as on stock they fire before any posted event.

use super::{Work, Worker, nginx};
use crate::nginx::log::{EVENT, debug};
use crate::nginx::{Cycle, Event, Queue};
use crate::observe::Cause;
use crate::scheduler::{Lane, MS, Place, SLICE, Verdict};
use crate::timers::Origin;

/// A reader that posts itself to the next iteration, as TLS does, may have an answer still unread.
/// Timeouts wait for it once, and then for this long, since it may also never finish.
const READERS_TIME: u64 = 50 * MS;

/// The turn that a handler ran in.
#[derive(Clone, Copy)]
pub struct Turn<'a> {
    pub origin: Origin,
    pub began: u64,
    /// `None` for work that was in no queue.
    pub place: Option<&'a Place>,
    /// Whether what is posted may be left to a later turn, when it outlasts a slice.
    pub may_defer: bool,
    /// When this turn's reader first posted itself, if this is a turn that it posted.
    pub reading_since: Option<u64>,
}

impl<'a> Turn<'a> {
    #[inline]
    pub fn in_queue(origin: Origin, began: u64, place: &'a Place) -> Turn<'a> {
        Turn { place: Some(place), ..Turn::outside_queue(origin, began) }
    }

    #[inline]
    pub fn outside_queue(origin: Origin, began: u64) -> Turn<'a> {
        Turn { origin, began, place: None, may_defer: true, reading_since: None }
    }

    /// For work that is nobody's, and of which nothing may be left to a later turn.
    pub fn whole(began: u64) -> Turn<'a> {
        Turn { may_defer: false, ..Turn::outside_queue(Origin::NOBODY, began) }
    }
}

/// Posted events that wait for a turn. They stay posted, in a queue of their own, so that their
/// owners can take them back.
#[derive(Clone, Copy)]
pub struct Batch {
    events: Queue,
    origin: Origin,
    kind: BatchKind,
}

#[derive(Clone, Copy)]
enum BatchKind {
    /// From `ngx_posted_next_events`, which nginx marks ready.
    Next {
        reading_since: u64,
    },
    Plain,
}

impl Worker {
    /// Ends a turn: runs what its handlers have left, and charges all of it to their client.
    #[inline]
    pub(super) fn follow_up(&'static self, cycle: Cycle, turn: Turn) {
        let nginx = nginx();
        if !nginx.posted_events().is_empty()
            || !nginx.posted_next_events().is_empty()
            || !nginx.posted_accept_events().is_empty()
            || has_any(nginx.posted_commit())
            || self.has_timers_for_now() && !self.gather_timers(&turn)
        {
            return self.run_follow_ups(cycle, turn);
        }
        self.charge(turn.origin, self.now.get() - turn.began);
        self.gave_way.set(false);
    }

    /// Fires the timers that the last few turns have left. No timeout may pass what they post.
    #[inline]
    pub(super) fn fire_gathered(&'static self, cycle: Cycle) {
        if self.has_timers_for_now() {
            self.run_follow_ups(cycle, Turn::whole(self.now.get()));
        }
    }

    #[inline]
    fn has_timers_for_now(&self) -> bool {
        self.timers.has_immediate() || has_any(nginx().posted_delayed_events())
    }

    /// Whether the timers may wait for later turns. Those of a turn that overtook count towards
    /// its lane's share, and OpenResty's would forget that they were armed for a datagram.
    #[inline(never)]
    fn gather_timers(&self, turn: &Turn) -> bool {
        let newest = nginx().posted_delayed_events().and_then(Queue::back);
        let stamp = (self.timers.others_armed(), newest.map_or(0, Event::address));
        turn.place.is_some_and(|place| !place.overtakes && !turn.origin.is_for_datagram())
            && self.gathering.borrow_mut().may_wait(turn.origin, stamp)
    }

    pub(super) fn serve_batch(&'static self, cycle: Cycle, batch: Batch, place: &Place) -> bool {
        let mut turn = Turn::in_queue(batch.origin, self.now.get(), place);
        if let BatchKind::Next { reading_since } = batch.kind {
            batch.events.for_each(Event::set_readable);
            turn.reading_since = Some(reading_since);
        }
        nginx().posted_events().append(batch.events);
        self.spare_queues.borrow_mut().push(batch.events);
        self.follow_up(cycle, turn);
        true
    }

    #[inline(never)]
    fn run_follow_ups(&'static self, cycle: Cycle, turn: Turn) {
        let (posted, began) = (nginx().posted_events(), self.now.get());
        let mut has_fired = false;
        loop {
            self.collect_posted(&turn);
            let is_over = self.now.get() >= began + SLICE;
            // As on stock, timers come before posted events.
            if let Some(due) = has_fired.then(|| self.timers.take_immediate(is_over)).flatten() {
                self.fire(due);
            } else if self.timers.has_immediate() && has_fired && is_over {
                // They re-arm themselves, perhaps without end.
                self.timers.defer_immediate();
            } else if self.timers.has_immediate() {
                self.timers.begin_immediate();
                has_fired = true;
            } else if is_over && turn.may_defer && !posted.is_empty() {
                let events = self.take_all(posted);
                self.resume_later(
                    Batch { events, origin: turn.origin, kind: BatchKind::Plain },
                    &turn,
                );
            } else if let Some(event) = pop(cycle, posted) {
                self.call(event, Cause::Posted, self.origin_of(event, turn.origin));
            } else {
                break;
            }
        }
        let (now, mut gathering) = (self.now.get(), self.gathering.borrow_mut());
        let is_shared = gathering.fired(now - began, |origin, cost| self.charge(origin, cost));
        self.charge(turn.origin, if is_shared { began } else { now } - turn.began);
        self.queue_next_events(&turn);
    }

    /// Moves the events of the other queues to `ngx_posted_events`, or to the back of the queue.
    fn collect_posted(&self, turn: &Turn) {
        let posted = nginx().posted_events();
        posted.append(nginx().posted_accept_events());
        if let Some(commit) = nginx().posted_commit().filter(|_| posted.is_empty()) {
            posted.append(commit);
        }
        // OpenResty's holds timers with no delay, and with `delayed` set, sleeps with none.
        let Some(delayed) = nginx().posted_delayed_events() else { return };
        while let Some(event) = delayed.pop() {
            if !event.delayed() {
                posted.post(event);
                continue;
            }
            event.set_delayed(false);
            let events = self.spare_queue();
            events.post(event);
            self.queue_at_back(Batch { events, origin: turn.origin, kind: BatchKind::Plain }, None);
        }
    }

    fn queue_next_events(&self, turn: &Turn) {
        let (next, gave_way, now) =
            (nginx().posted_next_events(), self.gave_way.take(), self.now.get());
        if next.is_empty() {
            return;
        }
        let mut has_reader = false;
        next.for_each(|event| has_reader |= !event.is_write());
        let reading_since = turn.reading_since.unwrap_or(now);
        let batch = Batch {
            events: self.take_all(next),
            origin: turn.origin,
            kind: BatchKind::Next { reading_since },
        };
        if gave_way {
            return self.resume_later(batch, turn);
        }
        self.queue_at_back(
            batch,
            turn.place.filter(|_| has_reader && now - reading_since < READERS_TIME),
        );
    }

    /// With `held_for`, the timeouts that waited for that turn wait for this one too.
    fn queue_at_back(&self, batch: Batch, held_for: Option<&Place>) {
        let mut scheduler = self.scheduler.borrow_mut();
        let verdict = batch.origin.session().map_or(Verdict::new(Lane::Heavy, 0), |session| {
            self.sessions.borrow_mut().client(session as usize).verdict(scheduler.crowd())
        });
        let poll = held_for.map_or_else(|| scheduler.polls.latest(), |place| place.poll);
        scheduler.push(Work::Posted(batch), verdict, poll, self.now.get());
    }

    /// Work that was in no queue, such as a tick's, has no place to keep.
    fn resume_later(&self, batch: Batch, turn: &Turn) {
        let Some(place) = turn.place else { return self.queue_at_back(batch, None) };
        self.scheduler.borrow_mut().resume(Work::Posted(batch), place, self.now.get() - turn.began);
    }

    #[inline]
    fn charge(&self, origin: Origin, cost: u64) {
        if let Some(session) = origin.session() {
            let now = self.now.get();
            self.sessions.borrow_mut().client(session as usize).charge(cost, now);
            self.lag.note_served(session as usize, now);
        }
    }

    /// Moves a queue's events to a spare one.
    pub(super) fn take_all(&self, queue: Queue) -> Queue {
        let spare = self.spare_queue();
        spare.append(queue);
        spare
    }

    pub(super) fn spare_queue(&self) -> Queue {
        self.spare_queues.borrow_mut().pop().unwrap_or_else(Queue::leak_new)
    }
}

#[inline]
fn has_any(queue: Option<Queue>) -> bool {
    queue.is_some_and(|queue| !queue.is_empty())
}

#[inline]
fn pop(cycle: Cycle, queue: Queue) -> Option<Event> {
    debug!(EVENT, cycle.log(), "posted event {:016X}", queue.front()?.address());
    queue.pop()
}

/// nginx's `ngx_event_process_posted`.
#[inline]
pub fn drain(cycle: Cycle, queue: Queue, mut run: impl FnMut(Event)) {
    while let Some(event) = pop(cycle, queue) {
        run(event);
    }
}

/// nginx's `ngx_event_move_posted_next`.
pub fn move_next(cycle: Cycle) {
    let next = nginx().posted_next_events();
    next.for_each(|event| {
        debug!(EVENT, cycle.log(), "posted next event {:016X}", event.address());
        event.set_readable();
    });
    nginx().posted_events().append(next);
}

/// Whether OpenResty's delayed queue forbids the poll to block.
#[inline]
pub fn any_delayed(cycle: Cycle) -> bool {
    let any = has_any(nginx().posted_delayed_events());
    if any {
        debug!(EVENT, cycle.log(), "posted delayed event queue not empty making poll timeout 0");
    }
    any
}
