//! Seeded runs of the two checks that the fuzz targets also drive.

use evcore_testhost::{differential, invariants};

fn run_seeds(check: fn(&[u8]) -> u64) -> u64 {
    let seeds = std::env::var("SEEDS").map_or(400, |seeds| seeds.parse().unwrap());
    let mut script = vec![0; 12_000];
    (0..seeds)
        .map(|seed| {
            println!("seed {seed}");
            fastrand::Rng::with_seed(seed).fill(&mut script);
            check(&script)
        })
        .sum()
}

#[test]
fn the_library_does_what_nginx_does() {
    assert!(run_seeds(differential::check) > 1000);
}

#[test]
fn prompt_scheduling_keeps_its_promises() {
    assert!(run_seeds(invariants::check) > 1000);
}
