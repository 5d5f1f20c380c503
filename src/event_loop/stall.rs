//! The line that names a handler that ran too long.

use std::cell::Cell;

use super::clock::{self, MS, SECOND};
use super::{nginx, settings};
use crate::nginx::log::{WARN, log};
use crate::nginx::symbols::Handler;
use crate::nginx::{ClientNumber, Event, Global, Pool};
use crate::stats;

/// Lines that may come at once. After them there is one a second.
const BURST: u64 = 5;

/// What is known of an event whose handler has run, and may have freed it.
pub struct Suspect {
    kind: &'static str,
    handler: usize,
    client: Client,
}

/// An event's log cannot be trusted, so it is read only for a stall, or as its pool goes.
#[derive(Clone, Copy)]
enum Client {
    Unread(ClientNumber),
    /// 0 for none.
    Read(u64),
}

struct Stalls {
    /// The running handler's.
    client: Cell<Client>,
    /// The thread's CPU time at the last sample, and the handlers' time since.
    cpu: Cell<u64>,
    work: Cell<u64>,
    /// When the allowance of lines will be whole again.
    refilled: Cell<u64>,
    unlogged: Cell<u64>,
}

static STALLS: Global<Stalls> = Global(Stalls {
    client: Cell::new(Client::Read(0)),
    cpu: Cell::new(0),
    work: Cell::new(0),
    refilled: Cell::new(0),
    unlogged: Cell::new(0),
});

/// Runs an event's handler, and keeps what a stall's line would say of it.
#[inline(always)]
pub fn call(event: Event, kind: &'static str) -> Suspect {
    let handler = event.handler();
    let outer = STALLS.client.replace(Client::Unread(event.client_number()));
    event.call();
    Suspect { kind, handler, client: STALLS.client.replace(outer) }
}

/// A handler that closes its connection frees the log that has the client's number.
#[inline(always)]
pub fn pool_freed(pool: Pool) {
    if let Client::Unread(number) = STALLS.client.get() {
        STALLS.client.set(number.read_in(pool).map_or(Client::Unread(number), Client::Read));
    }
}

/// CPU time costs a system call, so it is sampled only after each eighth of the threshold's worth
/// of work. That is fine enough to tell what a stall was mostly made of.
#[inline(always)]
pub fn note_work(duration: u64) {
    STALLS.work.set(STALLS.work.get() + duration);
    if STALLS.work.get() > settings().stall_threshold / 8 {
        sample_cpu();
    }
}

#[cold]
pub fn sample_cpu() {
    STALLS.cpu.set(nginx().cpu_ns());
    STALLS.work.set(0);
}

#[cold]
pub fn report(suspect: Suspect, duration: u64) {
    stats::mine().stalls.add(1);

    let now = clock::last();
    let refilled = STALLS.refilled.get().max(now) + SECOND;
    if refilled - now > BURST * SECOND {
        return STALLS.unlogged.set(STALLS.unlogged.get() + 1);
    }
    STALLS.refilled.set(refilled);

    let on_cpu = nginx().cpu_ns().saturating_sub(STALLS.cpu.get() + STALLS.work.get());
    let state = if 2 * on_cpu >= duration { "computing" } else { "off the CPU" };
    let client = match suspect.client {
        Client::Unread(number) => number.read_by_kernel().unwrap_or(0),
        Client::Read(number) => number,
    };
    let connection = match client {
        0 => String::new(),
        number => format!(", connection: *{number}"),
    };
    let unlogged = match STALLS.unlogged.take() {
        0 => String::new(),
        count => format!(", {count} earlier ones not logged"),
    };
    log!(
        WARN,
        "evcore: worker stalled for {} ms, {state}, event: {}, handler: {}{connection}{unlogged}",
        duration / MS,
        suspect.kind,
        Handler(suspect.handler),
    );
    // Looking up the name is not the next handler's time.
    clock::read();
}
