//! How much new work an iteration lets in before it polls again.
//!
//! Polling costs CPU, and gives the work in progress another turn at the new work's expense. So a
//! slice ends early only when that buys something, and never before new work has had its share.

use std::cell::Cell;

use super::dispatch::{self, ALLOWANCE};
use super::intake::Intake;
use crate::event_loop::clock::{self, MS, SECOND, US};
use crate::event_loop::nginx;
use crate::nginx::{Global, Msec, host};
use crate::timers::{Kind, TIMERS};

/// The most events in a slice: what stock takes from one poll.
const LONGEST: u64 = 512;
/// An unmarked timer waits for the replies that are in. Requests are let in so few at a time that
/// their replies should take this long.
const REPLY_TIME: u64 = 250 * US;
/// For how long after an unmarked timer has fired another is expected.
const EXPECTANCY: u64 = 2 * SECOND;
/// How much handler time the estimate of a reply's cost looks back over.
const MEMORY: u64 = 100 * MS;

/// What recent iterations have shown.
#[derive(Clone, Copy)]
struct History {
    admitted: u64,
    reply_time: u64,
    total_time: u64,
    unmarked_expected_until: u64,
}

const NO_HISTORY: History =
    History { admitted: 0, reply_time: 0, total_time: 0, unmarked_expected_until: 0 };

static HISTORY: Global<Cell<History>> = Global(Cell::new(NO_HISTORY));

pub fn reset() {
    HISTORY.set(NO_HISTORY);
}

pub struct Slice {
    history: History,
    admitted: u64,
    polled_at: Option<Msec>,
    poll_cost: u64,
    replies: u64,
    /// The time that this iteration's work in progress took, and the replies' part of it.
    progress_time: u64,
    reply_time: u64,
}

impl Slice {
    /// Call when the work in progress is done.
    #[inline(always)]
    pub fn begin(intake: &Intake) -> Slice {
        let progress_time = dispatch::io_time();
        let reply_time = match intake.others {
            0 => progress_time,
            others => progress_time * intake.replies / (intake.replies + others),
        };
        Slice {
            history: HISTORY.get(),
            admitted: 0,
            polled_at: intake.poll.time,
            poll_cost: intake.poll.cost,
            replies: intake.replies,
            progress_time,
            reply_time,
        }
    }

    #[inline(always)]
    pub fn note_unmarked(&mut self, fired: bool) {
        if fired {
            self.history.unmarked_expected_until = clock::last() + EXPECTANCY;
        }
    }

    #[inline(always)]
    pub fn count(&mut self) {
        self.admitted += 1;
    }

    #[inline(always)]
    pub fn is_over(&self) -> bool {
        // Shutdown closes idle connections, so the requests that have come on them go first.
        self.admitted > 0 && self.wants_poll() && self.has_had_its_share() && nginx().quit() == 0
    }

    #[inline(always)]
    fn wants_poll(&self) -> bool {
        let now = host().now();
        let History { admitted, reply_time, unmarked_expected_until, .. } = self.history;
        let replies_would_bunch = clock::last() < unmarked_expected_until
            && self.admitted * reply_time > REPLY_TIME * admitted.max(1);
        // A timeout needs a poll after its deadline, but is in no hurry.
        let timeout_needs_poll = || {
            self.polled_at != Some(now)
                && self.given() >= 4 * (self.progress_time + self.poll_cost)
                && TIMERS.has_due(Kind::Timeout, now)
        };
        self.admitted >= LONGEST
            || replies_would_bunch
            || TIMERS.has_due(Kind::Unmarked, now)
            || timeout_needs_poll()
    }

    fn has_had_its_share(&self) -> bool {
        let given = self.given();
        // A request has a reply or two, so matching replies' time or number would only feed them.
        let against_replies = 4 * self.admitted >= self.replies || given >= self.reply_time;
        let against_others = given >= self.progress_time - self.reply_time;
        let against_timers = given >= ALLOWANCE || !dispatch::timers_are_busy();
        against_replies && against_others && against_timers
    }

    #[inline(always)]
    fn given(&self) -> u64 {
        dispatch::io_time().saturating_sub(self.progress_time)
    }

    #[inline(always)]
    pub fn end(self) {
        let mut history = self.history;
        history.admitted += self.admitted;
        history.reply_time += self.reply_time;
        history.total_time += dispatch::io_time();
        if history.total_time > MEMORY {
            let keep = |figure: u64| {
                (u128::from(figure) * u128::from(MEMORY / 2) / u128::from(history.total_time))
                    as u64
            };
            (history.admitted, history.reply_time) =
                (keep(history.admitted), keep(history.reply_time));
            history.total_time = MEMORY / 2;
        }
        HISTORY.set(history);
    }
}
