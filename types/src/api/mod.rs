//! What users write and see. The SDK re-exports these types, so their public items are a stable interface.

pub mod action;
pub mod approval;
pub mod budget;
mod builders;
pub mod definition;
pub mod event;
pub mod fleet;
pub mod ids;
pub mod input;
pub mod issuer;
pub mod notifier;
pub mod playbook;
pub mod refusal;
pub mod rule;
pub mod run;
pub mod runbook;
pub mod schedule;
pub mod stage;
pub mod time;
pub mod user;
pub mod wait;
pub mod workflow;
