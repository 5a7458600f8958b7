//! Measures whether one user's heavy work, or a long history, costs anybody else.

mod deadlines;
mod growth;
mod history;
mod load;

use std::time::Duration;

use clap::ValueEnum;

use self::load::Shape;

#[derive(clap::Args)]
pub struct Args {
    /// Only these rows
    rows: Vec<Row>,
    /// Divide every size by this, to try the benchmark itself
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=100))]
    shrink: u32,
    /// The hosts' lease, in seconds
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u64).range(1..=60))]
    lease: u64,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Row {
    /// Beside a loop of 10,000 items over 10,000 inputs
    Inputs,
    /// Beside jobs whose templates use all their fuel
    Fuel,
    /// Beside a run of a million skipped jobs
    Skipped,
    /// Beside 30 runs of those three kinds at once
    Many,
    /// Beside a backlog of 1,000 rules
    Rules,
    /// The controller's CPU for ten times the loop items or inputs
    Growth,
    /// `audit --since` and `attach` on longer logs
    History,
}

/// Gives each size as the limits have it, or a fraction of that.
#[derive(Clone, Copy)]
struct Scale(u32);

impl Scale {
    fn of(self, full: usize) -> usize {
        full.div_ceil(self.0 as usize)
    }
}

pub async fn run(Args { rows, shrink, lease }: Args) {
    let (scale, lease) = (Scale(shrink), Duration::from_secs(lease));
    for row in if rows.is_empty() { Row::value_variants() } else { &rows } {
        match row {
            Row::Inputs => deadlines::measure(Shape::Inputs, scale, lease).await,
            Row::Fuel => deadlines::measure(Shape::Fuel, scale, lease).await,
            Row::Skipped => deadlines::measure(Shape::Skipped, scale, lease).await,
            Row::Many => deadlines::measure(Shape::Many, scale, lease).await,
            Row::Rules => deadlines::measure(Shape::Rules, scale, lease).await,
            Row::Growth => growth::measure(scale).await,
            Row::History => history::measure(scale).await,
        }
    }
}
