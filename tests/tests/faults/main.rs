//! Three controllers, three etcd members and three agents under continuous traffic, while things are done to them.
//!
//! Every test ends by running all the checkers over what happened, and prints its part of the report to stderr. The
//! tests take turns, because each judges deadlines.

mod blobs;
mod controllers;
mod hosts;
mod links;
mod queue;
mod restore;
mod rig;
mod store;
