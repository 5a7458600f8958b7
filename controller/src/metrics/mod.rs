//! Metrics, health and readiness. `meters` counts as things happen, `scrape` looks when asked, and `server` answers.
//!
//! But for the names of schedules, every label's values are a fixed list, so the number of series does not depend on the
//! fleet or on its users.

mod meters;
mod schedules;
mod scrape;
mod server;

use prometheus_client::metrics::family::Family;

pub use self::meters::Meters;
pub use self::scrape::readiness;
pub use self::server::Server;

/// A metric with one label.
type By<M> = Family<[(&'static str, &'static str); 1], M>;
