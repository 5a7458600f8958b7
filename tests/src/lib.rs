//! Simulator, cluster harness, checkers and scenarios.

pub mod etcd;
pub mod s3;
