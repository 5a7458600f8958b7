//! The benchmarks that need no peers still run, at a hundredth of their size. What they measure is not judged here.

use std::env;
use std::path::Path;
use std::process::Command;

use leasehand_tests::harness::Network;

const BENCH: &str = env!("CARGO_BIN_EXE_leasehand-bench");

#[tokio::test]
async fn every_row_of_the_containment_benchmark_gives_its_figures() {
    let figures =
        [("job lost", 5), ("command / idle", 10), ("items that", 2), ("inputs, ", 2), ("times / short log", 6)];
    assert_figures(&["containment", "--lease", "4"], &figures).await;
}

#[tokio::test]
async fn both_rows_of_the_stages_benchmark_give_their_ratios() {
    assert_figures(&["stages"], &[("stages / steps", 1), ("artifact / sync", 1)]).await;
}

#[tokio::test]
async fn both_rows_of_the_runbooks_benchmark_give_their_ratios() {
    assert_figures(&["runbooks"], &[("start / apply", 1), ("busy / idle", 1)]).await;
}

/// Each figure is some text, and the number of lines that have it with a value.
async fn assert_figures(args: &[&str], figures: &[(&str, usize)]) {
    // The benchmarks refuse to run where there is a route to anywhere.
    let Some(network) = Network::create().await else { return };
    let _inside = network.enter();
    let mut bench = Command::new(BENCH);
    if env::var_os("LEASEHAND_TEST_BIN_DIR").is_none() {
        bench.env("LEASEHAND_TEST_BIN_DIR", Path::new(BENCH).parent().unwrap());
    }
    let output = bench.args(args).args(["--shrink", "100"]).output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{printed}{}", String::from_utf8_lossy(&output.stderr));

    for &(figure, rows) in figures {
        let lines = printed.lines().filter(|line| line.contains(figure));
        let values = lines.filter_map(|line| line.rsplit_once(": ")?.1.split(' ').next()?.parse::<f64>().ok());
        assert_eq!(values.filter(|value| value.is_finite()).count(), rows, "{figure:?} in {printed}");
    }
}
