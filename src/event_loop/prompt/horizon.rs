//! How far each kind of timer that waits for input may fire.
//!
//! A horizon is the time of the last poll whose relevant input has been delivered. Input is not
//! delivered while its reader has posted itself to the next iteration to read on, as TLS and any
//! handler that gives way do. An endless upload would do that for ever, so patience is limited.

use std::cell::Cell;

use super::dispatch;
use crate::event_loop::clock::{self, MS};
use crate::event_loop::nginx;
use crate::nginx::{Event, Global, Msec};
use crate::timers::{Kind, TIMERS};

pub static UNMARKED: Global<Horizon> = Global(Horizon::new(Kind::Unmarked, MS));
pub static TIMEOUTS: Global<Horizon> = Global(Horizon::new(Kind::Timeout, 50 * MS));

pub struct Horizon {
    pub kind: Kind,
    patience: u64,
    /// The last poll whose reports have been handled.
    handled: Cell<Option<Msec>>,
    state: Cell<State>,
}

#[derive(Clone, Copy)]
enum State {
    Idle,
    /// Timers are due at `time`, and wait for readers to finish.
    Waiting {
        time: Msec,
        since: u64,
        iteration: u64,
    },
    /// Timers that are due at this time may fire.
    Open(Msec),
}

impl Horizon {
    const fn new(kind: Kind, patience: u64) -> Horizon {
        Horizon { kind, patience, handled: Cell::new(None), state: Cell::new(State::Idle) }
    }

    pub fn reset(&self) {
        self.handled.set(None);
        self.state.set(State::Idle);
    }

    #[inline(always)]
    pub fn advance(&self, time: Msec) {
        self.handled.set(Some(time));
    }

    /// The time up to which timers may fire, if any is due by then.
    #[inline(always)]
    pub fn open(&self) -> Option<Msec> {
        let handled = self.handled.get()?;
        if TIMERS.has_due(self.kind, handled) {
            return self.open_for_due(handled);
        }
        self.state.set(State::Idle);
        None
    }

    fn open_for_due(&self, handled: Msec) -> Option<Msec> {
        let (time, since, iteration) = match self.state.get() {
            State::Open(time) if TIMERS.has_due(self.kind, time) => return Some(time),
            State::Waiting { time, since, iteration } if TIMERS.has_due(self.kind, time) => {
                (time, since, iteration)
            }
            _ => (handled, clock::last(), dispatch::iteration()),
        };
        let is_patient =
            iteration == dispatch::iteration() || clock::last() - since < self.patience;
        if is_patient && any_reader_posted() {
            self.state.set(State::Waiting { time, since, iteration });
            return None;
        }
        self.state.set(State::Open(time));
        Some(time)
    }
}

fn any_reader_posted() -> bool {
    nginx().posted_next_events().iter().any(|link| !Event::from_posted(link).is_write())
}
