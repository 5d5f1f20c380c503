//! The line that says which timers keep an old worker alive.

use std::cell::Cell;
use std::collections::BTreeMap;

use super::{MS, SECOND};
use crate::nginx::log::{NOTICE, WARN, log};
use crate::nginx::symbols::Handler;
use crate::nginx::{Event, Msec, host};

/// Handlers named in one line, which nginx cuts at 2 KiB.
const NAMED: usize = 8;

/// When shutdown began, and how long after that the next line is due.
pub struct Linger(Cell<Option<(u64, u64)>>);

impl Linger {
    pub const fn new() -> Linger {
        Linger(Cell::new(None))
    }

    pub fn start(&self) {
        self.0.set(None);
    }

    /// Writes the line if it is due, and returns the time to the next. They come after 1 s, 10 s,
    /// 100 s, 1,000 s and then hourly.
    pub fn until_next_line<Armed: Iterator<Item = Event>>(
        &self,
        now: u64,
        armed: impl FnOnce() -> Armed,
    ) -> Msec {
        let (began, mut next) = self.0.get().unwrap_or((now, SECOND));
        let lingered = now - began;
        if lingered >= next {
            report(if next == SECOND { NOTICE } else { WARN }, lingered / SECOND, armed());
            next = (10 * next).min(lingered + 3600 * SECOND).max(lingered + SECOND);
        }
        self.0.set(Some((began, next)));
        (next - lingered).div_ceil(MS) as Msec
    }
}

fn report(level: u32, seconds: u64, armed: impl Iterator<Item = Event>) {
    let now = host().now();
    let mut by_handler = BTreeMap::<usize, (u64, isize)>::new();
    for event in armed.filter(|event| !event.cancelable()) {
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
