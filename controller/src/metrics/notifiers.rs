//! The metrics of each notifier.

use std::time::SystemTime;

use leasehand_model::Timestamp;
use leasehand_model::leader::NotifierLag;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::registry::Registry;

use super::{Gauges, Named};

pub fn register(notifiers: &[NotifierLag], registry: &mut Registry) {
    let [backlog, oldest, failing] = std::array::from_fn(|_| Gauges::default());
    let [delivered, given_up, failures] = std::array::from_fn(|_| Named::<Counter>::default());
    let now = Timestamp(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as i64);
    for lag in notifiers {
        let labels = vec![("notifier", lag.name.clone())];
        backlog.get_or_create(&labels).set(lag.backlog as f64);
        oldest.get_or_create(&labels).set(lag.oldest.map_or(0.0, |time| now.since(time).as_secs_f64()));
        failing.get_or_create(&labels).set(lag.failing_since.is_some().into());
        delivered.get_or_create(&labels).inc_by(lag.delivered);
        given_up.get_or_create(&labels).inc_by(lag.given_up);
        failures.get_or_create(&labels).inc_by(lag.failed_attempts);
    }
    registry.register("notifier_backlog_events", "Events that wait to be delivered", backlog);
    registry.register("notifier_oldest_wait_seconds", "The age of the oldest of them", oldest);
    registry.register("notifier_failing", "Whether its latest attempt to send failed", failing);
    registry.register("notifier_delivered_events", "Events that its receiver has taken", delivered);
    registry.register("notifier_given_up_events", "Events that it will never deliver", given_up);
    registry.register("notifier_failed_attempts", "Attempts to send a message that have failed", failures);
}
