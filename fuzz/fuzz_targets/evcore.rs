//! The first byte chooses the check, and the rest is its script.
#![no_main]

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use evcore_testhost::{differential, invariants};

static OPERATIONS: AtomicU64 = AtomicU64::new(0);

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((choice, script)) = input.split_first() else { return };
    let count =
        if choice % 4 == 0 { invariants::check(script) } else { differential::check(script) };
    let before = OPERATIONS.fetch_add(count, Relaxed);
    if (before + count) / 10_000_000 > before / 10_000_000 {
        eprintln!("{} operations", before + count);
    }
});
