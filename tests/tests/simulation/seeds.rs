//! Random histories.
//!
//! `LEASEHAND_SEED=n` replays one with a trace; add `--nocapture` to see it pass. `LEASEHAND_SEEDS=a..b` runs others.

use std::ops::Range;
use std::panic::catch_unwind;
use std::time::Instant;

use leasehand_tests::check::Report;
use leasehand_tests::sim::simulate;

const SEEDS: Range<u64> = 0..2_000;
const THREADS: usize = 2;
/// Failures that are printed in full.
const SHOWN: usize = 10;

#[test]
fn every_random_history_keeps_every_guarantee() {
    // Poisoned steps and hostile templates panic by design, and their reports would bury a real failure's.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if !leasehand_model::contain::is_catching() {
            report(panic)
        }
    }));
    if let Ok(seed) = std::env::var("LEASEHAND_SEED") {
        let ending = simulate(seed.trim().parse().expect("LEASEHAND_SEED is a number"), true);
        return ending.verdict().unwrap_or_else(|problems| panic!("{problems}"));
    }
    let (seeds, began) = (seeds(), Instant::now());
    let (mut report, mut failures) = (Report::default(), Vec::new());
    std::thread::scope(|scope| {
        let shares = (0..THREADS).map(|thread| seeds.clone().skip(thread).step_by(THREADS));
        for thread in Vec::from_iter(shares.map(|share| scope.spawn(|| explore(share)))) {
            let (found, failed) = thread.join().unwrap();
            report.merge(found);
            failures.extend(failed);
        }
    });
    failures.sort();
    for (seed, problems) in failures.iter().take(SHOWN) {
        let lines = problems.lines().filter(|line| !line.ends_with(" 0 violations"));
        println!("LEASEHAND_SEED={seed}\n{}\n", Vec::from_iter(lines).join("\n"));
    }
    assert!(failures.is_empty(), "failed seeds: {:?}", Vec::from_iter(failures.iter().map(|(seed, _)| seed)));
    println!("seeds {seeds:?} in {:.1?}\n{report}", began.elapsed());
    report.verdict(|_| (seeds.end - seeds.start) / 20).unwrap_or_else(|problems| panic!("{problems}"));
}

#[test]
fn one_seed_replays_one_history() {
    let text = |seed| format!("{:?}", simulate(seed, false).history);
    for seed in 0..10 {
        assert!(text(seed) == text(seed), "seed {seed} gave two histories");
    }
    assert!(text(0) != text(1));
}

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("LEASEHAND_SEEDS") else { return SEEDS };
    let bounds = text.trim().split_once("..").and_then(|(first, end)| Some(first.parse().ok()?..end.parse().ok()?));
    bounds.expect("LEASEHAND_SEEDS is a range, such as 0..500")
}

fn explore(seeds: impl Iterator<Item = u64>) -> (Report, Vec<(u64, String)>) {
    let (mut report, mut failures) = (Report::default(), Vec::new());
    for seed in seeds {
        match catch_unwind(|| simulate(seed, false)) {
            Ok(ending) => {
                failures.extend(ending.verdict().err().map(|problems| (seed, problems)));
                report.merge(ending.report);
            }
            Err(_) => failures.push((seed, "it panicked".into())),
        }
    }
    (report, failures)
}
