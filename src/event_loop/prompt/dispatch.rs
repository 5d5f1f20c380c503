//! Running handlers, with pacing timers between them, and sharing the time out.
//!
//! In one iteration each kind of timer may run for [`ALLOWANCE`] and for as long again as I/O
//! has. So a million due timers leave requests served, and a flood of I/O leaves timers firing.
//! A timer also pays for the events that it posts, or the two could feed each other for ever.

use std::cell::Cell;

use super::horizon::Horizon;
use crate::event_loop::clock::{self, MS};
use crate::event_loop::{monitor, nginx, posted};
use crate::nginx::{Cycle, Event, Global, Msec, host};
use crate::timers::{Due, Kind, Runaway, TIMERS};

pub const ALLOWANCE: u64 = MS;

/// Charged for a timer at least, so that expiry ends even if the clock stands still.
const LEAST_CHARGE: u64 = 50;

struct Accounts {
    iteration: Cell<u64>,
    io: Cell<u64>,
    timers: [Cell<u64>; Kind::ALL.len()],
    /// For a kind that has posted an event: how many others are still ahead of it.
    posted_behind: [Cell<Option<usize>>; Kind::ALL.len()],
    zero_delays: Runaway,
}

static ACCOUNTS: Global<Accounts> = Global(Accounts {
    iteration: Cell::new(0),
    io: Cell::new(0),
    timers: [const { Cell::new(0) }; Kind::ALL.len()],
    posted_behind: [const { Cell::new(None) }; Kind::ALL.len()],
    zero_delays: Runaway::new(),
});

#[inline(always)]
pub fn begin_iteration() {
    ACCOUNTS.iteration.set(iteration() + 1);
    ACCOUNTS.io.set(0);
    ACCOUNTS.timers.iter().for_each(|spent| spent.set(0));
    clock::update_nginx();
    if !TIMERS.has_due(Kind::Immediate, host().now()) {
        ACCOUNTS.zero_delays.restart(&TIMERS);
    }
}

#[inline(always)]
pub fn iteration() -> u64 {
    ACCOUNTS.iteration.get()
}

/// The time that I/O has had in this iteration.
#[inline(always)]
pub fn io_time() -> u64 {
    ACCOUNTS.io.get()
}

#[inline(always)]
pub fn account(io: u64) {
    ACCOUNTS.io.set(io_time() + io);
}

#[inline(always)]
pub fn may_fire(kind: Kind) -> bool {
    ACCOUNTS.timers[kind as usize].get() < ALLOWANCE + io_time()
}

/// Whether some kind of timer has had its allowance in this iteration.
pub fn timers_are_busy() -> bool {
    ACCOUNTS.timers.iter().any(|spent| spent.get() >= ALLOWANCE)
}

#[inline(never)]
pub fn run_io(event: Event) {
    account(monitor::run_io(event));
    boundary();
}

pub fn run_posted(event: Event) {
    let duration = monitor::run_posted(event);
    let mut is_io = true;
    for (kind, ahead) in Kind::ALL.into_iter().zip(&ACCOUNTS.posted_behind) {
        if ahead.replace(ahead.get().map(|ahead| ahead.saturating_sub(1))) == Some(0) {
            charge(kind, duration);
            is_io = false;
        }
    }
    if is_io {
        account(duration);
    }
    boundary();
}

/// What happens between any two handlers: the clock moves on, and pacing timers fire.
#[inline(always)]
pub fn boundary() {
    clock::update_nginx();
    if !TIMERS.is_quiet() {
        fire_pacing();
    }
}

#[inline(never)]
fn fire_pacing() {
    loop {
        TIMERS.sort_due();
        let Some(due) = take(Kind::Pacing, host().now()) else { return };
        run_timer(Kind::Pacing, due);
        clock::update_nginx();
    }
}

/// Fires the timers that a horizon allows. Returns whether there were any.
#[inline(always)]
pub fn fire(horizon: &Horizon) -> bool {
    !TIMERS.is_quiet() && fire_due(horizon)
}

#[inline(never)]
fn fire_due(horizon: &Horizon) -> bool {
    let Some(time) = horizon.open() else { return false };
    while let Some(due) = take(horizon.kind, time) {
        run_timer(horizon.kind, due);
        boundary();
    }
    true
}

/// Runs timers armed with no delay and then posted events, as stock does, until neither has left
/// more of the other. HTTP/3's `keepalive_timeout 0` depends on that order.
#[inline(always)]
pub fn settle(cycle: Cycle) {
    if !TIMERS.is_quiet() || !nginx().posted_events().is_empty() {
        settle_all(cycle);
    }
}

#[inline(never)]
fn settle_all(cycle: Cycle) {
    loop {
        while let Some(due) = take(Kind::Immediate, host().now()) {
            ACCOUNTS.zero_delays.step(due.event);
            run_timer(Kind::Immediate, due);
            boundary();
        }
        if nginx().posted_events().is_empty() {
            return ACCOUNTS.posted_behind.iter().for_each(|ahead| ahead.set(None));
        }
        posted::drain(cycle, nginx().posted_events(), run_posted);
    }
}

fn take(kind: Kind, time: Msec) -> Option<Due> {
    if TIMERS.has_due(kind, time) && may_fire(kind) { TIMERS.take_due(kind, time) } else { None }
}

#[inline(never)]
fn run_timer(kind: Kind, due: Due) {
    let posted = nginx().posted_events();
    let last = posted.back();
    charge(kind, monitor::run_timer(due));

    let ahead = &ACCOUNTS.posted_behind[kind as usize];
    if posted.back() != last && ahead.get().is_none() {
        ahead.set(Some(posted.iter().count().saturating_sub(1)));
    }
}

fn charge(kind: Kind, duration: u64) {
    let spent = &ACCOUNTS.timers[kind as usize];
    spent.set(spent.get() + duration.max(LEAST_CHARGE));
}
