//! Leaving a listener to another worker, and taking one over from another.

use super::{HandOver, Listeners, OUT_OF_DESCRIPTORS, State};
use crate::balance::{Choice, PAUSE, Relief};
use crate::nginx::{Cycle, INFINITE, Listener, Msec};
use crate::scheduler::{Lane, MS, Verdict};
use crate::worker::{Worker, nginx};

/// After this many hand-overs in a row that came to nothing, the worker accepts.
const FRUITLESS: u8 = 2;
const IN_A_ROW: u64 = 100 * MS;
fn watch(listener: Listener, on: bool) {
    if listener.is_open() {
        nginx().watch_listener(listener.connection(), on);
    }
}

impl Worker {
    /// Watches the listeners whose pause is over. Returns how long it is until the next one's is.
    #[inline]
    pub(in crate::worker) fn resume_listeners(&self, cycle: Cycle) -> Msec {
        if self.balance.number().is_none() {
            return INFINITE;
        }
        let (listeners, now) = (&mut *self.listeners.borrow_mut(), self.now.get());
        if (1..=now).contains(&listeners.out_of_descriptors_until) {
            // nginx tries again on a timer, which it arms anew if it is still out of them.
            let mut watched = listeners.states.iter().flatten().map(|state| state.listener);
            let is_out = watched.any(|one| one.is_open() && one.connection().read().timer_set());
            listeners.out_of_descriptors_until = if is_out { now + OUT_OF_DESCRIPTORS } else { 0 };
        }
        let has_room = self.free_connections(cycle) > self.settings.get().capacity / 16;
        self.balance.set_can_accept(
            has_room && !listeners.is_leaving && now >= listeners.out_of_descriptors_until,
        );

        let (Listeners { states, paused, .. }, mut soonest) = (listeners, INFINITE);
        paused.retain(|&index| {
            let Some(state) = states[index].as_mut() else { return false };
            if state.paused_until.take_if(|until| *until <= now).is_some() {
                watch(state.listener, true);
            }
            state
                .paused_until
                .inspect(|until| soonest = soonest.min((until - now).div_ceil(MS) as Msec))
                .is_some()
        });
        soonest
    }

    /// The kernel tells only one worker of a connection, so one that is about to quit takes the
    /// one that it left to another.
    #[cold]
    pub(in crate::worker) fn stop_sharing_listeners(&self) {
        self.listeners.borrow_mut().is_leaving = true;
        self.balance.set_can_accept(false);
        self.give_turns_to(None, |_, state| state.paused_until.is_some());
    }

    /// Queues some listeners that no poll has reported.
    #[inline(never)]
    pub(super) fn give_turns_to(
        &self,
        cycle: Option<Cycle>,
        is_wanted: impl Fn(usize, &State) -> bool,
    ) {
        let count = self.listeners.borrow().states.len();
        for index in 0..count {
            let mut listeners = self.listeners.borrow_mut();
            let state = listeners.states[index].as_mut().filter(|state| is_wanted(index, state));
            let Some(state) = state.filter(|state| !state.listener.is_datagram()) else { continue };
            // The kernel has not told this worker of what waits, but does once it watches anew.
            state.paused_until = None;
            watch(state.listener, false);
            watch(state.listener, true);
            drop(listeners);
            let verdict =
                cycle.map_or(Verdict::new(Lane::Heavy, 0), |cycle| self.judge(cycle, index));
            let poll = self.scheduler.borrow_mut().polls.latest();
            self.queue_listener_as(index, verdict, poll);
        }
    }

    /// False if the next connection is left to another worker, and the listener paused.
    pub(super) fn should_take(&self, cycle: Cycle, index: usize) -> bool {
        let Some((me, neighbour)) = self.balance.number().zip(self.balance.neighbour()) else {
            return true;
        };
        let (listeners, now) = (&mut *self.listeners.borrow_mut(), self.now.get());
        if listeners.is_leaving || listeners.state(index).listener.is_datagram() {
            return true;
        }
        let state = listeners.state(index);
        let (owner, is_full) = (state.listener.owner(), cycle.is_full());
        let mut other = match owner {
            None => match self.balance.choose(cycle.open_connections(), now) {
                Choice::Accept { .. } => Some(me),
                Choice::HandTo(worker) => Some(worker),
            },
            Some(owner) => match (
                self.balance.relief(owner, if owner == me { neighbour } else { me }, now),
                owner == me,
            ) {
                (Relief::Needed, true) => Some(neighbour),
                (_, true) | (Relief::Needed, false) => Some(me),
                (Relief::WakeOwner, false) => Some(owner),
                (Relief::NotNeeded, false) => None,
            },
        };
        if is_full && other == Some(me) {
            let only = owner.map(|owner| if owner == me { neighbour } else { owner });
            other = self.balance.instead_of_dropping(only, now).or(other);
        }
        if other == Some(me) {
            return true;
        }
        let is_in_doubt = other.is_some_and(|worker| !self.hand_over(state, index, worker));
        if is_in_doubt && !is_full {
            return true;
        }
        watch(state.listener, false);
        if state.paused_until.replace(now + PAUSE).is_none() {
            listeners.paused.push(index);
        }
        false
    }

    /// False if there is doubt that the worker will take it.
    fn hand_over(&self, state: &mut State, index: usize, worker: usize) -> bool {
        let now = self.now.get();
        let came_to_nothing = |last: &HandOver| {
            now - last.at < IN_A_ROW && self.balance.accepts_of(last.worker) == last.its_accepts
        };
        let fruitless = state
            .last_hand_over
            .take()
            .filter(came_to_nothing)
            .map_or(0, |last| last.fruitless + 1);
        let is_handed = fruitless < FRUITLESS
            && self.balance.ask(worker, index, now, |slot, pid| nginx().wake_worker(slot, pid));
        state.last_hand_over = is_handed.then(|| HandOver {
            worker,
            its_accepts: self.balance.accepts_of(worker),
            at: now,
            fruitless,
        });
        is_handed
    }
}
