//! The containment benchmark still runs, at a hundredth of its size. What it measures is not judged here.

use std::env;
use std::path::Path;
use std::process::Command;

use leasehand_tests::harness::Network;

const BENCH: &str = env!("CARGO_BIN_EXE_leasehand-bench");

#[tokio::test]
async fn every_row_of_the_containment_benchmark_gives_its_figures() {
    // The benchmarks refuse to run where there is a route to anywhere.
    let Some(network) = Network::create().await else { return };
    let _inside = network.enter();
    let mut bench = Command::new(BENCH);
    if env::var_os("LEASEHAND_TEST_BIN_DIR").is_none() {
        bench.env("LEASEHAND_TEST_BIN_DIR", Path::new(BENCH).parent().unwrap());
    }
    let output = bench.args(["containment", "--shrink", "100", "--lease", "4"]).output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{printed}{}", String::from_utf8_lossy(&output.stderr));

    for (figure, rows) in
        [("job lost", 5), ("command / idle", 10), ("items that", 2), ("inputs, ", 2), ("times / short log", 6)]
    {
        let lines = printed.lines().filter(|line| line.contains(figure));
        let values = lines.filter_map(|line| line.rsplit_once(": ")?.1.split(' ').next()?.parse::<f64>().ok());
        assert_eq!(values.filter(|value| value.is_finite()).count(), rows, "{figure:?} in {printed}");
    }
}
