//! Simulator, cluster harness, checkers and scenarios.

pub mod etcd;
pub mod harness;
pub mod s3;
