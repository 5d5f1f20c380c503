//! The line that names a handler that ran too long.

use std::cell::Cell;

use super::{Cause, MS, SECOND};
use crate::nginx::log::{WARN, log};
use crate::nginx::symbols::Handler;
use crate::nginx::{ClientNumber, Event};

/// Lines that may come at once. After them there is one a second.
const BURST: u64 = 5;

/// What is known of an event whose handler has run, and may have freed it.
pub struct Suspect {
    pub cause: Cause,
    handler: usize,
    client: ClientNumber,
}

impl Suspect {
    pub fn new(event: Event, cause: Cause) -> Suspect {
        Suspect { cause, handler: event.handler(), client: event.client_number() }
    }
}

pub struct Stalls {
    /// When the allowance of lines will be whole again.
    refilled: Cell<u64>,
    unlogged: Cell<u64>,
}

impl Stalls {
    pub const fn new() -> Stalls {
        Stalls { refilled: Cell::new(0), unlogged: Cell::new(0) }
    }

    #[cold]
    pub fn report(&self, suspect: Suspect, duration: u64, now: u64) {
        let refilled = self.refilled.get().max(now) + SECOND;
        if refilled - now > BURST * SECOND {
            return self.unlogged.set(self.unlogged.get() + 1);
        }
        self.refilled.set(refilled);

        let kind = match suspect.cause {
            Cause::Read => "read",
            Cause::Write => "write",
            Cause::Accept => "accept",
            Cause::Posted => "posted",
            Cause::Timer => "timer",
        };
        let connection = match suspect.client.read_by_kernel().unwrap_or(0) {
            0 => String::new(),
            number => format!(", connection: *{number}"),
        };
        let unlogged = match self.unlogged.take() {
            0 => String::new(),
            count => format!(", {count} earlier ones not logged"),
        };
        log!(
            WARN,
            "evcore: worker stalled for {} ms, event: {kind}, handler: {}{connection}{unlogged}",
            duration / MS,
            Handler(suspect.handler),
        );
    }
}
