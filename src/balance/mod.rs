//! Spreading new connections over the workers.
//!
//! Each worker keeps its load in a *seat*, in memory that all workers of one configuration share.
//! Before it accepts, a worker looks at the others' seats. If another should have the connection,
//! it asks that one to take it and leaves the listener for a moment. Whenever there is doubt it
//! accepts, so a worker that is stopped or dead can delay a connection but never strand it. Only a
//! worker that would have to drop the connection leaves it even then.
//!
//! - [`choice`]: who should accept, as a pure function.
//! - [`seats`]: the shared memory.

mod choice;
mod seats;

use std::cell::Cell;
use std::io;

pub use choice::{Choice, Load, Relief};
use seats::Seat;

const MS: u64 = 1_000_000;

/// How long a worker leaves a listener to another. A worker that has neither polled nor answered
/// for as long is stuck.
pub const PAUSE: u64 = 3 * MS;
/// A worker is saturated if it was busy for 85% of this time. That is several times what a burst
/// of a thousand accepts takes.
const WINDOW: u64 = 50 * MS;
const SATURATED_PERCENT: u64 = 85;

/// One worker's view of the seats.
pub struct Balance {
    seats: Cell<&'static [Seat]>,
    /// This worker's number, while it takes part.
    number: Cell<Option<usize>>,
    /// When the current window began, the time in polls since, and the connections closed by then.
    window: Cell<(u64, u64, u64)>,
    /// How many connections closed in the last window.
    churn: Cell<u64>,
    /// Up to how many connections, and until when, the last choice to accept holds.
    allowance: Cell<(u64, u64)>,
}

impl Balance {
    pub const fn new() -> Balance {
        Balance {
            seats: Cell::new(&[]),
            number: Cell::new(None),
            window: Cell::new((0, 0, 0)),
            churn: Cell::new(0),
            allowance: Cell::new((0, 0)),
        }
    }

    /// Makes seats for the workers that the master is about to start, in place of any for the last.
    pub fn create_seats(&self, workers: usize) -> io::Result<()> {
        if self.number.get().is_none() {
            // SAFETY: only a worker that takes part holds on to a seat.
            unsafe { seats::unmap(self.seats.replace(&[])) };
            self.seats.set(seats::map(workers)?);
        }
        Ok(())
    }

    /// Takes this worker's seat, if there are any.
    pub fn join(&self, number: usize, process_slot: u32, now: u64) {
        if let Some(seat) = self.seats.get().get(number) {
            seat.take(process_slot);
            self.number.set(Some(number));
            self.window.set((now, 0, 0));
        }
    }

    #[inline]
    pub fn number(&self) -> Option<usize> {
        self.number.get()
    }

    /// The worker that takes this one's connections under `reuseport`.
    pub fn neighbour(&self) -> Option<usize> {
        Some((self.number()? + 1) % self.seats.get().len())
    }

    #[inline]
    pub fn poll_begins(&self, connections: usize, now: u64) {
        if let Some(seat) = self.mine() {
            seat.set_connections(connections as u64);
            seat.set_state(true, now);
        }
    }

    /// Returns the listeners that others have asked this worker to take from, as bits.
    #[inline]
    pub fn poll_ended(&self, took: u64, now: u64) -> u64 {
        let Some(seat) = self.mine() else { return 0 };
        seat.set_state(false, now);
        let (began, idle, closed) = self.window.get();
        self.window.set((began, idle + took, closed));
        if now - began >= WINDOW {
            let now_closed = seat.accepts().saturating_sub(seat.connections());
            seat.set_saturated(100 * (idle + took) <= (100 - SATURATED_PERCENT) * (now - began));
            self.churn.set(now_closed.saturating_sub(closed) * WINDOW / (now - began));
            self.window.set((now, 0, now_closed));
            self.allowance.set((0, 0));
        }
        seat.take_requests()
    }

    #[inline]
    pub fn accepted(&self, connections: usize) {
        if let Some(seat) = self.mine() {
            seat.count_accept();
            seat.set_connections(connections as u64);
        }
    }

    #[inline]
    pub fn set_can_accept(&self, can_accept: bool) {
        if !can_accept {
            self.allowance.set((0, 0));
        }
        self.mine().inspect(|seat| seat.set_can_accept(can_accept));
    }

    /// Who should take the next connection of a listener that all workers share. Reading every
    /// seat costs a cache miss each, so a choice to accept holds for a while.
    #[inline]
    pub fn choose(&self, connections: usize, now: u64) -> Choice {
        let Some(number) = self.number() else { return Choice::Accept { up_to: u64::MAX } };
        let (up_to, until) = self.allowance.get();
        if connections as u64 <= up_to && now < until {
            return Choice::Accept { up_to };
        }
        let me = Load { connections: connections as u64, ..self.load(number, now) };
        let choice = choice::choose(me, self.others(now), self.churn.get());
        if let Choice::Accept { up_to } = choice {
            self.allowance.set((up_to, now + PAUSE));
        }
        choice
    }

    /// Under `reuseport`: whether `neighbour` should take the connections of `owner`.
    pub fn relief(&self, owner: usize, neighbour: usize, now: u64) -> Relief {
        let load = |worker| {
            let load = self.load(worker, now);
            // A worker that can ask is not stuck.
            Load { is_responsive: load.is_responsive || self.number() == Some(worker), ..load }
        };
        choice::relief(load(owner), load(neighbour))
    }

    /// Asks a worker to take from a listener. `wake` gets its process slot and id, if it has to be
    /// woken, and says whether it could be. Returns false if the worker will not hear of it.
    pub fn ask(
        &self,
        worker: usize,
        listener: usize,
        now: u64,
        wake: impl FnOnce(u32, u32) -> bool,
    ) -> bool {
        let seat = &self.seats.get()[worker];
        !seat.request(bit_of(listener), now) || wake(seat.process_slot(), seat.pid())
    }

    /// Who should take a connection that this worker would drop. With `only`, no other will do.
    pub fn instead_of_dropping(&self, only: Option<usize>, now: u64) -> Option<usize> {
        let may_take = |(other, _): &(usize, Load)| only.is_none_or(|only| *other == only);
        choice::instead_of_dropping(self.others(now).filter(may_take))
    }

    /// How many connections a worker has accepted.
    pub fn accepts_of(&self, worker: usize) -> u64 {
        self.seats.get()[worker].accepts()
    }

    fn others(&self, now: u64) -> impl Iterator<Item = (usize, Load)> {
        let others = (0..self.seats.get().len()).filter(|&other| Some(other) != self.number());
        others.map(move |other| (other, self.load(other, now)))
    }

    fn load(&self, worker: usize, now: u64) -> Load {
        let seat = &self.seats.get()[worker];
        let (is_polling, since) = seat.state();
        let for_long = |since: u64| now.saturating_sub(since) >= PAUSE;
        Load {
            connections: seat.connections(),
            can_accept: seat.can_accept(),
            is_responsive: (is_polling || !for_long(since))
                && !seat.unanswered_since().is_some_and(for_long),
            is_polling,
            is_saturated: seat.is_saturated()
                && !(is_polling && now.saturating_sub(since) >= WINDOW),
        }
    }

    #[inline]
    fn mine(&self) -> Option<&'static Seat> {
        self.seats.get().get(self.number.get()?)
    }
}

/// Listeners beyond the 64th share bits, which costs the worker that is asked a spare `accept`.
pub fn bit_of(listener: usize) -> u64 {
    1 << (listener % u64::BITS as usize)
}
