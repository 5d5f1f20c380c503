//! What runs next.
//!
//! The scheduler is told of polls, times and costs, and knows nothing of nginx. It holds **one
//! queue in the kernel's order**. Work is never sorted by what it is: replies ahead of requests,
//! say, would overflow the upstream pool and starve requests. The queue has three *lanes*, each
//! first in, first out, and the oldest turn of all goes next, with one exception. Once that turn
//! has waited a while, a younger one of the light lane may overtake it, for half of the worker's
//! time at most. So a light client never waits longer than in the kernel's order, and nobody waits
//! over twice as long.
//!
//! - [`fairness`]: who is light.
//! - [`gathering`]: when timers with no delay fire.
//! - [`horizon`]: up to when timeouts may fire.
//!
//! Times and costs are in nanoseconds, but for deadlines, which are nginx's milliseconds.
#![forbid(unsafe_code)]

mod fairness;
mod gathering;
mod horizon;

use std::collections::VecDeque;

pub use fairness::{Client, Crowd, Newcomers, Verdict};
pub use gathering::Gathering;
pub use horizon::{Poll, Polls, STOCKS_BATCH, Valve};

pub const US: u64 = 1_000;
pub const MS: u64 = 1_000_000;

/// How long a worker that is behind runs one kind of work before it polls again. A light client
/// waits for this long to be noticed, and a poll that finds nothing costs under a microsecond.
pub const SLICE: u64 = 250 * US;
/// How long a handler runs before it is asked to give way. Doing so costs it a few microseconds.
pub const GIVE_WAY_AFTER: u64 = 500 * US;
/// Until the oldest turn has waited this long nothing overtakes it, so a worker that keeps up
/// runs everything in the kernel's order.
const PATIENCE: u64 = 2 * MS;
/// For this long, work that gives way keeps its place, as it would on stock by not giving way.
/// After that it shares the worker with what is behind it, since it may have no end.
const KEEPS_PLACE: u64 = 20 * MS;
/// For this long, work of a light client stays light when it gives way.
const STAYS_LIGHT: u64 = 4 * MS;
/// How far ahead of its half each kind of work may get, so that a burst is served at once.
const BURST: u64 = 2 * MS;
const BURST_OF_TICKS: u64 = 10 * MS;
/// The queue waits while it owes this many timeouts. Fewer would break up batches of cheap ones.
const MOST_OWED: u64 = 16;

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Lane {
    Light,
    Heavy,
    /// Long work that gives way again and again, such as a big compressed download.
    Bulk,
}

/// A turn's place in the queue.
#[derive(Clone, Copy)]
pub struct Place {
    /// The poll that reported the work. Timeouts after that poll's time wait for this turn.
    pub poll: Poll,
    /// When it was queued; 0 for work that has begun already.
    pub queued_at: u64,
    pub verdict: Verdict,
    order: u64,
    /// How long the work ran before it gave way.
    has_run: u64,
    pub overtakes: bool,
}

impl Place {
    /// After this turn, in a run of turns that began at `start`. While nothing has waited long,
    /// what a poll reported could not overtake. It would only break up the batch, and the peers
    /// would have to be woken more often.
    #[inline]
    pub fn is_worth_polling_after(&self, start: u64, now: u64) -> bool {
        self.overtakes || now - self.queued_at.min(start) >= PATIENCE
    }
}

/// The two kinds of timer that share the worker with the queue.
#[derive(Clone, Copy)]
pub enum Timers {
    Ticks,
    Timeouts,
}

/// Holds one kind of work to half of the time, while other work is waiting.
struct Share {
    credit: i64,
    burst: i64,
}

impl Share {
    const fn new(burst: u64) -> Share {
        Share { credit: burst as i64, burst: burst as i64 }
    }

    fn allows(&self) -> bool {
        self.credit > 0
    }

    fn spend(&mut self, cost: u64) {
        self.credit -= cost as i64;
    }

    fn earn(&mut self, others_cost: u64) {
        self.credit = (self.credit + others_cost as i64).min(self.burst);
    }
}

pub struct Scheduler<Work> {
    lanes: [VecDeque<(Work, Place)>; 3],
    len: usize,
    next_order: u64,
    crowd: Crowd,
    light: Share,
    bulk: Share,
    timers: [Share; 2],
    /// While due timeouts are left over, one must fire for each timer that the queue arms. A timer
    /// is its request's work, and cheap requests must not run ahead of their expensive timers.
    owed: Option<u64>,
    pub polls: Polls,
    pub newcomers: Newcomers,
}

impl<Work> Scheduler<Work> {
    pub const fn new() -> Self {
        Scheduler {
            lanes: [const { VecDeque::new() }; 3],
            len: 0,
            next_order: 0,
            crowd: Crowd::NONE,
            light: Share::new(BURST),
            bulk: Share::new(BURST),
            timers: [Share::new(BURST_OF_TICKS), Share::new(BURST)],
            owed: None,
            polls: Polls::new(),
            newcomers: Newcomers::new(),
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn crowd(&self) -> Crowd {
        self.crowd
    }

    /// Adds work at the back. `queued_at` is as in [`Place`].
    #[inline]
    pub fn push(&mut self, work: Work, verdict: Verdict, poll: Poll, queued_at: u64) {
        let place = Place {
            poll,
            queued_at,
            verdict,
            order: self.next_order,
            has_run: 0,
            overtakes: false,
        };
        self.next_order += 1;
        self.count_in(&place);
        self.lanes[verdict.lane as usize].push_back((work, place));
    }

    /// Adds the rest of some work that gave way after `cost`, in a turn that is not yet done.
    pub fn resume(&mut self, work: Work, turn: &Place, cost: u64) {
        let has_run = turn.has_run + cost;
        let lane = match turn.verdict.lane {
            Lane::Light if has_run < STAYS_LIGHT => Lane::Light,
            _ if has_run < KEEPS_PLACE => Lane::Heavy,
            _ => Lane::Bulk,
        };
        // Its next piece is expected to cost what this one did. Counted whole, one download would
        // make everybody else look cheap.
        let verdict = Verdict::new(lane, cost);
        let mut place = Place { queued_at: 0, verdict, has_run, overtakes: false, ..*turn };
        if lane != Lane::Heavy {
            place.order = self.next_order;
            self.next_order += 1;
        }
        if lane == Lane::Bulk {
            place.poll = self.polls.latest();
            // What it has kept waiting until now goes first.
            if turn.verdict.lane != Lane::Bulk {
                self.bulk.spend(cost + BURST);
            }
        }
        self.count_in(&place);
        let queue = &mut self.lanes[lane as usize];
        queue.insert(queue.partition_point(|(_, other)| other.order <= place.order), (work, place));
    }

    /// The same for a series of separate jobs, such as a listener's connections. It stays light
    /// for as long as `each` of them is, however long it has run.
    pub fn resume_series(&mut self, work: Work, turn: &Place, cost: u64, each: Verdict) {
        match each.lane {
            Lane::Light => self.push(work, each, turn.poll, 0),
            _ => self.resume(work, turn, cost),
        }
    }

    /// The next turn. It holds its poll back until [`Scheduler::done`].
    #[inline]
    pub fn pop(&mut self, now: u64) -> Option<(Work, Place)> {
        if self.owed >= Some(MOST_OWED) {
            return None;
        }
        let head = |lane: Lane| {
            self.lanes[lane as usize].front().map(|(_, place)| (place.order, place.queued_at))
        };
        let (mut oldest, mut first) = (Lane::Heavy, head(Lane::Heavy));
        for lane in [Lane::Light, Lane::Bulk] {
            if head(lane).is_some_and(|other| first.is_none_or(|first| other < first)) {
                (oldest, first) = (lane, head(lane));
            }
        }
        let is_late = now.saturating_sub(first?.1) >= PATIENCE;
        // Light work that has begun would not have let the others past on stock.
        let is_urgent = |(_, queued_at)| is_late || queued_at == 0;
        let lane = match oldest {
            Lane::Heavy | Lane::Bulk
                if self.light.allows() && head(Lane::Light).is_some_and(is_urgent) =>
            {
                Lane::Light
            }
            // On stock it would have all of the worker, so it need not wait for a backlog.
            _ if self.bulk.allows() && head(Lane::Bulk).is_some() => Lane::Bulk,
            _ => oldest,
        };
        let (work, mut place) = self.lanes[lane as usize].pop_front()?;
        place.overtakes = lane != oldest;
        self.len -= 1;
        self.crowd.leave(place.verdict);
        Some((work, place))
    }

    /// The work that comes `ahead` turns from now in the heavy lane, for the caches' sake.
    #[inline]
    pub fn peek(&self, ahead: usize) -> Option<&Work> {
        let heavy = &self.lanes[Lane::Heavy as usize];
        if heavy.is_empty() { &self.lanes[Lane::Light as usize] } else { heavy }
            .get(ahead)
            .map(|(work, _)| work)
    }

    /// Ends a turn. `cost` is `None` if there turned out to be nothing to do.
    #[inline]
    pub fn done(&mut self, turn: &Place, cost: Option<u64>) {
        self.polls.release(turn.poll);
        self.newcomers.served(turn.verdict, cost, self.crowd);
        cost.into_iter().for_each(|cost| self.crowd.note_turn(cost));
        // Nobody is owed anything once nothing waits.
        let cost = if self.len == 0 { i32::MAX as u64 } else { cost.unwrap_or(0) };
        match turn.verdict.lane {
            Lane::Light if turn.overtakes && self.len != 0 => {
                self.light.spend(cost);
                self.bulk.earn(cost);
            }
            Lane::Bulk if turn.overtakes && self.len != 0 => self.bulk.spend(cost),
            _ => {
                self.light.earn(cost);
                self.bulk.earn(cost);
            }
        }
        self.timers.iter_mut().for_each(|share| share.earn(cost));
    }

    /// For the timers that a turn has armed, other than connections' timeouts.
    #[inline]
    pub fn armed(&mut self, count: u64) {
        // One handler that arms a mass of timers must not make the queue wait for as many.
        self.owed = self.owed.map(|owed| owed + count.min(STOCKS_BATCH));
    }

    /// Says whether due timeouts were left for the next iteration.
    #[inline]
    pub fn timeouts_left_over(&mut self, any: bool) {
        self.owed = any.then(|| self.owed.unwrap_or(0));
    }

    /// Whether due timers of this kind may run now. A mass of them gets half of the worker.
    #[inline]
    pub fn may_fire(&self, kind: Timers) -> bool {
        self.len == 0 || self.timers[kind as usize].allows() || self.owes(kind)
    }

    #[inline]
    pub fn fired(&mut self, kind: Timers, cost: u64) {
        if self.owes(kind) {
            self.owed = self.owed.map(|owed| owed - 1);
            self.timers[Timers::Ticks as usize].earn(cost);
        } else if self.len != 0 {
            self.timers[kind as usize].spend(cost);
        }
    }

    #[inline]
    fn owes(&self, kind: Timers) -> bool {
        self.owed > Some(0) && matches!(kind, Timers::Timeouts)
    }

    #[inline]
    fn count_in(&mut self, place: &Place) {
        self.len += 1;
        self.polls.hold(place.poll);
        self.crowd.join(place.verdict);
    }
}
