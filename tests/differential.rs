//! Seeded runs of the two checks that the fuzz targets also drive.

use evcore_testhost::{differential, invariants};

/// Seeds that reach states which few others do.
const RARE: [u64; 5] = [2257, 3741, 6218, 8959, 9665];

/// `SEEDS=FIRST..END` chooses others.
fn run_seeds(check: fn(&[u8]) -> u64) -> u64 {
    let seeds = std::env::var("SEEDS").unwrap_or("0..400".into());
    let (first, end) = seeds.split_once("..").expect("SEEDS must be FIRST..END");
    let (mut script, mut operations, mut failed) = (vec![0; 12_000], 0, Vec::new());
    for seed in (first.parse().unwrap()..end.parse().unwrap()).chain(RARE) {
        fastrand::Rng::with_seed(seed).fill(&mut script);
        match std::panic::catch_unwind(|| check(&script)) {
            Ok(count) => operations += count,
            Err(_) => {
                println!("that was seed {seed}");
                failed.push(seed);
            }
        }
    }
    assert!(failed.is_empty(), "{} seeds failed: {failed:?}", failed.len());
    println!("{operations} operations");
    operations
}

#[test]
fn the_library_does_what_nginx_does() {
    assert!(run_seeds(differential::check) > 1000);
}

#[test]
fn prompt_scheduling_keeps_its_promises() {
    assert!(run_seeds(invariants::check) > 1000);
}
