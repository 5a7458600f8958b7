//! The standard gRPC health service. It says what `/readyz` says.

use std::sync::Arc;

use tonic_health::ServingStatus;
use tonic_health::pb::health_server::{Health, HealthServer};
use tonic_health::server::HealthReporter;

use crate::metrics::readiness;
use crate::node::Node;

/// The protocol's name for the server as a whole.
const WHOLE_SERVER: &str = "";

/// Returns the service, and a future that keeps it true for as long as that is polled. The future never ends.
pub async fn service(node: Arc<Node>) -> (HealthServer<impl Health>, impl Future<Output = anyhow::Result<()>>) {
    let (reporter, service) = tonic_health::server::health_reporter();
    // A new reporter says SERVING, and a call could come before the first look at the controller.
    reporter.set_service_status(WHOLE_SERVER, ServingStatus::NotServing).await;
    (service, follow_readiness(node, reporter))
}

async fn follow_readiness(node: Arc<Node>, reporter: HealthReporter) -> anyhow::Result<()> {
    let (mut registration, mut members, mut leading) =
        (node.registration.subscribe(), node.members.subscribe(), node.leading.subscribe());
    let mut reported = ServingStatus::NotServing;
    loop {
        let status = if readiness(Some(&node)).is_ok() { ServingStatus::Serving } else { ServingStatus::NotServing };
        // Each report is sent to every watcher, even one that repeats the last.
        if status != reported {
            reporter.set_service_status(WHOLE_SERVER, status).await;
            reported = status;
        }
        tokio::select! {
            changed = registration.changed() => changed?,
            changed = members.changed() => changed?,
            changed = leading.changed() => changed?,
        }
    }
}
