//! Simulator, cluster harness, checkers and scenarios.

pub mod check;
pub mod etcd;
pub mod harness;
pub mod history;
pub mod link;
pub mod openssh;
pub mod otlp;
pub mod proxy;
pub mod receiver;
pub mod s3;
pub mod s3_front;
pub mod sim;
mod skip;

pub use skip::skip;
