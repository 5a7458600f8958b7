//! Real agent and supervisor processes, driven by a scripted controller on loopback.

mod gateway;
mod rig;

mod endings;
mod joining;
mod output;
mod restarts;
mod reuse;
#[path = "../../../tests/src/skip.rs"]
mod skip;
mod starting;
