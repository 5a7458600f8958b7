//! Metrics, health and readiness. `meters` counts as things happen, `scrape` looks when asked, and `server` answers.
//!
//! But for the names of schedules and notifiers, every label's values are a fixed list, so the number of series does not
//! depend on the fleet or on its users.

mod meters;
mod notifiers;
mod schedules;
mod scrape;
mod server;

use std::sync::atomic::AtomicU64;

use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;

pub use self::meters::Meters;
pub use self::scrape::readiness;
pub use self::server::Server;

/// A metric with one label.
type By<M> = Family<[(&'static str, &'static str); 1], M>;
/// A metric with the name of a stored definition among its labels. No such name has a sign that would need escaping.
type Named<M> = Family<Vec<(&'static str, String)>, M>;
type Gauges = Named<Gauge<f64, AtomicU64>>;
