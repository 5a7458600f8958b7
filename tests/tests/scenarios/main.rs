//! What users see of real controllers, agents and commands. One binary holds them all, because linking is slow.

mod access;
mod advice;
mod anonymous;
mod ansible;
mod api;
mod applying;
mod approvals;
mod archive;
mod artifacts;
mod backup;
mod benchmarks;
mod certificates;
mod clocks;
mod commands;
mod conditions;
mod config;
mod containment;
mod dev;
mod distance;
mod emit;
mod errors;
mod event_kinds;
mod failover;
mod features;
mod fetch;
mod leases;
mod locks;
mod logging;
mod login;
mod logins;
mod metrics;
mod networks;
mod notifiers;
mod operating;
mod output;
mod outside;
mod processes;
mod progress;
mod queue;
mod recordings;
mod relays;
mod releases;
mod restarts;
mod rollouts;
mod rsync;
mod rules;
mod runbook_inputs;
mod runbooks;
mod schedules;
mod sdk;
mod secrets;
mod ssh;
mod staged_files;
mod sync;
mod sync_links;
mod sync_preview;
mod targets;
mod tasks;
mod terminal;
mod traces;
mod tunnels;
mod tutorial;
mod ui;
mod untrusted;
mod upgrades;
mod users;
mod webhook;
mod workflow_files;
mod workflows;

/// The programs of the Python environment that `scripts/test` installs.
fn python_dir() -> String {
    format!("{}/.cache/leasehand-tests/python/bin", std::env::var("HOME").unwrap())
}

/// Every byte value, in an order that is the same on each run.
fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(length as u64).fill(&mut bytes);
    bytes
}
