//! Measures the controller's CPU for a workflow, and for one with ten times the loop items or inputs.

use std::time::Duration;

use leasehand_client::{RunState, Workflow};
use leasehand_model::limits::MAX_ITEMS;
use leasehand_tests::harness::{Cluster, procfs};
use tokio::time::sleep;

use super::Scale;
use super::load::{self, beside_inputs, looping, over_inputs, run_to_end, skipping};
use crate::fleet::Fleet;
use crate::measure::Target::AtMost;
use crate::measure::judge;
use crate::scale::until_online;

/// The kernel counts CPU in hundredths of a second, so a workflow is repeated until it has used this many milliseconds.
const LEAST_CPU_MS: usize = 2_000;
/// Every question costs the controller something, and a long run must not be charged for many.
const POLL: Duration = Duration::from_millis(50);
/// A controller that uses no more than a clock tick in this long has archived what it is going to.
const QUIET: (Duration, Duration) = (Duration::from_millis(300), Duration::from_millis(10));

pub async fn measure(scale: Scale) {
    let cluster = Cluster::start(0).await;
    let mut fleet = Fleet::default();
    fleet.grow(&cluster, 1, load::GROUP).await;
    until_online(&cluster, 1).await;
    let (few, many) = (scale.of(MAX_ITEMS / 10), 10 * scale.of(MAX_ITEMS / 10));
    println!("\nthe controller's CPU for {many} against {few}");
    for (what, small, large) in [
        ("items that are skipped", skipping(few), skipping(many)),
        ("items that run", looping(few), looping(many)),
        ("inputs, beside one loop", beside_inputs(few, few), beside_inputs(few, many)),
        ("inputs, each an item", over_inputs(few), over_inputs(many)),
    ] {
        let (small, large) = (cpu_of(&cluster, small, scale).await, cpu_of(&cluster, large, scale).await);
        judge(&format!("{what}, {large:.1?} / {small:.1?}"), large.div_duration_f64(small), AtMost(12.0));
    }
}

/// The mean for one run, with its share of the archiving that follows.
async fn cpu_of(cluster: &Cluster, workflow: Workflow, scale: Scale) -> Duration {
    let cpu = || procfs::cpu_time(cluster.controllers[0].pid()).unwrap();
    let (before, mut runs) = (cpu(), 0);
    while cpu() - before < Duration::from_millis(scale.of(LEAST_CPU_MS) as u64) {
        let run = run_to_end(&cluster.client, workflow.clone(), POLL, |_| {}).await.unwrap();
        assert_eq!(run.state, RunState::Succeeded, "{run:?}");
        runs += 1;
    }
    loop {
        let earlier = cpu();
        sleep(QUIET.0).await;
        if cpu() - earlier <= QUIET.1 {
            return (cpu() - before) / runs;
        }
    }
}
