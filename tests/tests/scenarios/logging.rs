//! Daemons' logs as JSON.

use leasehand_client::HostState;
use leasehand_tests::harness::Cluster;
use serde_json::Value;

#[tokio::test]
async fn every_line_of_a_json_log_is_json_whether_a_flag_a_variable_or_a_file_asks() {
    let mut cluster = Cluster::builder().controller_args(["--log-format", "json"]).hosts(0).start().await;
    let by_variable = cluster.agent("h1", &cluster.token(&[]).await).env("LEASEHAND_LOG_FORMAT", " JSON");
    cluster.start_agent("h1", by_variable.env("LEASEHAND_LOG", "a \"level\"\n")).await;
    let file = cluster.sandbox.write("agent.toml", "log_format = 'json'\r\n");
    let by_file = cluster.agent("h2", &cluster.token(&[]).await).args(["--config", &file]);
    cluster.start_agent("h2", by_file).await;
    cluster.wait_for_host("h2", HostState::Online).await;

    // A second copy of each cannot start, and says why in the same form at any level.
    for daemon in [&cluster.controllers[0], &cluster.agents[1]] {
        let refused = daemon.launch.clone().env("LEASEHAND_LOG", "off").run().await;
        let log = entries(&refused.stderr);
        assert!(!refused.status.success() && log.len() == 1 && log[0]["level"] == "ERROR", "{log:?}");
    }
    for daemon in cluster.agents.iter_mut().chain(&mut cluster.controllers) {
        let log = entries(&daemon.stop().await.exits(0).stderr);
        assert!(log.iter().all(|entry| entry["timestamp"].is_string() && entry["message"].is_string()), "{log:?}");
        assert!(log.iter().any(|entry| entry["message"].as_str().unwrap().starts_with("stop")), "{log:?}");
    }
    let wrong = cluster.agent("h3", "none").args(["--log-format", "xml"]);
    wrong.run().await.exits(2).says("the formats are text and json");
}

fn entries(log: &str) -> Vec<Value> {
    log.lines().map(|line| serde_json::from_str(line).unwrap_or_else(|_| panic!("not JSON: {line}"))).collect()
}
