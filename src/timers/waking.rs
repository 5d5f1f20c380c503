//! When the worker must next wake, and the upkeep that keeps the answer true.

use super::expiry::TREE_LOOKAHEAD;
use super::lists::Lines;
use super::note::{self};
use super::wheel::UPKEEP_STEP;
use super::{Form, Timers};
use crate::nginx::{INFINITE, Msec, before, earlier, host, later};

/// How often the wheels are moved on, in milliseconds, while they have nothing to move down.
const UPKEEP_EVERY: Msec = 256;
#[inline]
fn wait_until(time: Option<Msec>) -> Msec {
    let now = host().now();
    time.map_or(INFINITE, |time| later(time, now).wrapping_sub(now))
}

impl Timers {
    /// Now and then, moves the wheels on to a time up to which all timers have fired, and does a
    /// step of upkeep.
    #[inline]
    pub fn upkeep(&'static self, timeouts_fired: Msec, now: Msec) {
        if now.wrapping_sub(self.last_upkeep.get()) >= UPKEEP_EVERY {
            self.advance_wheels(timeouts_fired, now);
        }
    }

    #[inline(never)]
    fn advance_wheels(&'static self, timeouts_fired: Msec, now: Msec) {
        let has_more = self.form.get() == Form::Wheel
            && self.stand_ins.advance(timeouts_fired)
                | self.timeouts.advance(timeouts_fired)
                | self.ticks.advance(now);
        // A wheel that unfired timers have held back must be moved again soon, or its far items
        // would keep the poll from sleeping.
        let cursors = [self.stand_ins.cursor(), self.timeouts.cursor(), self.ticks.cursor()];
        let reached = if self.is_tree() { now } else { cursors.into_iter().fold(now, earlier) };
        self.last_upkeep.set(if has_more { now.wrapping_sub(UPKEEP_EVERY) } else { reached });
        self.recover_from_damage();
    }

    /// nginx's `ngx_event_find_timer`.
    #[inline]
    pub fn find(&'static self) -> Msec {
        let has_only_stand_ins =
            self.timeouts.is_known_empty() && self.ticks.is_known_empty() && self.lines.are_empty();
        let soonest =
            if has_only_stand_ins && !self.is_tree() { INFINITE } else { self.find_listed() };
        if self.recover_from_damage() {
            return 0;
        }
        // A stale stand-in must not wake the worker, so those in the way are put right now.
        for _ in 0..UPKEEP_STEP {
            let wake = self.stand_ins.next_wake().filter(|wake| wait_until(Some(wake.0)) < soonest);
            let Some((time, stand_in)) = wake else { return soonest };
            if self.refile_if_stale(stand_in).is_some() {
                return wait_until(Some(time));
            }
        }
        0
    }

    #[inline(never)]
    fn find_listed(&'static self) -> Msec {
        if self.is_tree() {
            return wait_until(self.next_wake_in_tree());
        }
        let wakes = [self.timeouts.next_wake(), self.ticks.next_wake()];
        let mut soonest = wakes
            .map(|wake| wait_until(wake.map(|wake| wake.0)))
            .into_iter()
            .fold(INFINITE, Msec::min);
        if !self.lines.are_empty() {
            soonest = Lines::ALL
                .map(|line| wait_until(self.lines.first(line).map(note::due)))
                .into_iter()
                .fold(soonest, Msec::min);
        }
        soonest
    }

    fn next_wake_in_tree(&'static self) -> Option<Msec> {
        let mut wake = None;
        // SAFETY: the tree is reset with the store, and only read here.
        for node in unsafe { self.tree.iter() }.take(TREE_LOOKAHEAD) {
            if node.event() == self.tree.placeholder()
                || wake.is_some_and(|wake| !before(node.key(), wake))
            {
                break;
            }
            wake = Some(wake.map_or(note::due(node), |wake| earlier(wake, note::due(node))));
        }
        wake
    }
}
