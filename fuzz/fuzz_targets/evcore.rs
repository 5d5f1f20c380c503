//! The first byte chooses the check, and the rest is its script.
#![no_main]

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use evcore_testhost::{differential, invariants};

static OPERATIONS: AtomicU64 = AtomicU64::new(0);

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((choice, script)) = input.split_first() else { return };
    // Starting a simulation costs as much as thousands of operations, and some faults take a
    // long history. So half of the scripts go on at random from where the input ends.
    let mut script = script.to_vec();
    if choice & 0x80 != 0 {
        let mut random =
            fastrand::Rng::with_seed(BuildHasherDefault::<DefaultHasher>::new().hash_one(input));
        script.resize(input.len() + 200_000, 0);
        random.fill(&mut script[input.len()..]);
    }
    let count =
        if choice % 4 == 0 { invariants::check(&script) } else { differential::check(&script) };
    let before = OPERATIONS.fetch_add(count, Relaxed);
    if (before + count) / 10_000_000 > before / 10_000_000 {
        eprintln!("{} operations", before + count);
    }
});
