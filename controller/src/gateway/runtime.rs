//! The threads that serve hosts' connections.

use std::io;

use tokio::runtime::{Builder, Handle, Runtime};

/// A runtime for hosts alone. Dropping it closes their connections.
///
/// A runtime runs its tasks in the order in which they wake. When a whole fleet speaks at once, each step of anything
/// else on it waits behind thousands of them. That must not be the renewal of the controller's registration or its link
/// to the leader, because losing those sets the same fleet dialling.
pub struct HostRuntime(Option<Runtime>);

impl HostRuntime {
    pub fn start() -> io::Result<(HostRuntime, Handle)> {
        let runtime = Builder::new_multi_thread().thread_name("hosts").enable_all().build()?;
        let handle = runtime.handle().clone();
        Ok((HostRuntime(Some(runtime)), handle))
    }
}

impl Drop for HostRuntime {
    fn drop(&mut self) {
        // A plain drop waits for the threads, which is not allowed inside another runtime.
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}
