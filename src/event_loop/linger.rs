//! The line that says which timers keep an old worker alive.

use std::cell::Cell;
use std::collections::BTreeMap;

use super::clock::{self, MS, SECOND};
use super::nginx;
use crate::nginx::log::{NOTICE, WARN, log};
use crate::nginx::symbols::Handler;
use crate::nginx::{Global, Msec, host};
use crate::timers::TIMERS;

/// Handlers named in one line, which nginx cuts at 2 KiB.
const NAMED: usize = 8;

/// When shutdown began, and how long after that the next line is due.
static LINGER: Global<Cell<Option<(u64, u64)>>> = Global(Cell::new(None));

pub fn start() {
    LINGER.set(None);
}

/// Shortens the poll's timeout to the next line, which comes after 1 s, 10 s, 100 s, 1,000 s and
/// then hourly.
#[inline(always)]
pub fn limit(timeout: Msec) -> Msec {
    if nginx().exiting() == 0 { timeout } else { timeout.min(until_next_line()) }
}

#[cold]
fn until_next_line() -> Msec {
    let (began, mut next) = LINGER.get().unwrap_or((clock::last(), SECOND));
    let lingered = clock::last() - began;
    if lingered >= next {
        report(if next == SECOND { NOTICE } else { WARN }, lingered / SECOND);
        next = (10 * next).min(lingered + 3600 * SECOND).max(lingered + SECOND);
    }
    LINGER.set(Some((began, next)));
    super::publish_modes();
    (next - lingered).div_ceil(MS) as Msec
}

fn report(level: u32, seconds: u64) {
    let now = host().now();
    let mut by_handler = BTreeMap::<usize, (u64, isize)>::new();
    for event in TIMERS.events().filter(|event| !event.cancelable()) {
        let (count, latest) = by_handler.entry(event.handler()).or_default();
        *count += 1;
        *latest = (event.timer().key().wrapping_sub(now) as isize).max(*latest);
    }
    let mut holders: Vec<_> = by_handler.into_iter().collect();
    holders.sort_by_key(|&(_, figures)| std::cmp::Reverse(figures));

    let total: u64 = holders.iter().map(|(_, (count, _))| count).sum();
    let Some(latest) = holders.iter().map(|&(_, (_, latest))| latest).max() else { return };
    let mut parts: Vec<String> = holders
        .iter()
        .take(NAMED)
        .map(|&(handler, (count, latest))| {
            format!("{count} of {}, latest in {latest} ms", Handler(handler))
        })
        .collect();
    if holders.len() > NAMED {
        parts.push(format!("{} more handlers", holders.len() - NAMED));
    }
    log!(
        level,
        "evcore: still shutting down after {seconds} s, held by {total} timers, \
         latest deadline in {latest} ms: {}",
        parts.join("; ")
    );
}
