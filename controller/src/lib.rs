//! The Leasehand controller: it serves agents and clients, and decides for the cluster while it leads.

#[doc(hidden)]
pub mod blobs;
#[doc(hidden)]
pub mod layout;
#[doc(hidden)]
pub mod pki;
#[doc(hidden)]
pub mod store;

mod api;
mod archive;
mod asciicast;
mod backup;
mod cache;
mod chunks;
mod clock;
mod cluster;
mod controller;
mod disk;
mod gateway;
mod leadership;
mod marker;
mod metrics;
mod node;
mod notify;
mod oidc;
mod outbound;
mod reading;
mod settings;
mod upkeep;
mod uploads;
mod webhook;

pub use backup::{Restored, restore};
pub use controller::{Controller, init};
#[doc(hidden)]
pub use leadership::Transaction;
pub use settings::Settings;
pub use store::EtcdSettings;
pub use webhook::WebhookSettings;
