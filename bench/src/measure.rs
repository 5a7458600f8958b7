//! Times things in turns, and reports ratios against their targets.

use std::fmt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use leasehand_tests::harness::Launch;

/// One way to do the work. Each call does it once, checks the result, and says how long the work itself took.
pub struct Side<'a> {
    name: &'static str,
    once: Box<dyn Fn() -> LocalBoxFuture<'a, Duration> + 'a>,
    /// A slow peer takes part in only so many rounds.
    rounds: usize,
}

impl<'a> Side<'a> {
    pub fn new<F: Future<Output = Duration> + 'a>(name: &'static str, once: impl Fn() -> F + 'a) -> Side<'a> {
        Side { name, once: Box::new(move || once().boxed_local()), rounds: usize::MAX }
    }

    /// A command that must succeed, and print `text` this many times.
    pub fn printing(name: &'static str, launch: Launch, text: &'static str, count: usize) -> Side<'a> {
        Side::new(name, move || {
            let (spent, printed) = time(launch.command());
            assert_eq!(printed.matches(text).count(), count, "{name} printed {printed:.2000}");
            async move { spent }
        })
    }

    pub fn at_most(self, rounds: usize) -> Side<'a> {
        Side { rounds, ..self }
    }
}

/// Runs a command to its successful end. Returns the time from its start, and what it printed.
pub fn time(mut command: Command) -> (Duration, String) {
    let began = Instant::now();
    let output = command.stdin(Stdio::null()).output().unwrap();
    let spent = began.elapsed();
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{command:?} ended with {}: {printed:.2000}", output.status);
    (spent, printed)
}

/// The sides' medians, in seconds.
pub struct Medians {
    pub title: &'static str,
    pub sides: Vec<(&'static str, f64)>,
}

/// Each round begins with another side, so that none always follows the same one. A first round warms up, uncounted.
pub async fn take_turns(title: &'static str, rounds: usize, pause: Duration, sides: Vec<Side<'_>>) -> Medians {
    let mut times = vec![Vec::new(); sides.len()];
    for round in 0..=rounds {
        for index in (0..sides.len()).map(|turn| (turn + round) % sides.len()) {
            if round <= sides[index].rounds {
                tokio::time::sleep(pause).await;
                let spent = (sides[index].once)().await;
                times[index].extend((round > 0).then_some(spent));
            }
        }
    }
    println!("\n{title}");
    let median = |(side, mut times): (&Side<'_>, Vec<Duration>)| {
        times.sort();
        let (count, median) = (times.len(), times[times.len() / 2]);
        println!("  {:<14} {median:>9.2?}   ({:.2?} to {:.2?}, {count} times)", side.name, times[0], times[count - 1]);
        (side.name, median.as_secs_f64())
    };
    Medians { title, sides: sides.iter().zip(times).map(median).collect() }
}

impl Medians {
    pub fn of(&self, name: &str) -> Option<f64> {
        self.sides.iter().find(|(side, _)| *side == name).map(|(_, median)| *median)
    }

    /// Prints one median divided by another, if both sides took part.
    pub fn ratio(&self, over: &str, under: &str, target: Target) {
        if let (Some(above), Some(below)) = (self.of(over), self.of(under)) {
            judge(&format!("{over} / {under}"), above / below, target);
        }
    }
}

#[derive(Clone, Copy)]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
    None,
}

pub fn judge(what: &str, value: f64, target: Target) {
    let verdict = |met: bool, words: fmt::Arguments<'_>| format!("   {} ({words})", if met { "met" } else { "MISSED" });
    let verdict = match target {
        Target::AtLeast(least) => verdict(value >= least, format_args!("at least {least}")),
        Target::AtMost(most) => verdict(value <= most, format_args!("at most {most}")),
        Target::None => String::new(),
    };
    println!("  {what}: {value:.2}{verdict}");
}

pub fn mebibytes(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}
