//! Prints the fleet and its history, and then each change as it happens, through any failover.
//!
//!     cargo run -p leasehand-client --example watch_hosts

use leasehand_client::{Client, Result};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let client = Client::connect().await?;
    for host in client.hosts("").await? {
        println!("{} is {} since {}", host.name, host.state, host.since);
    }
    let mut events = client.events(0, "host/**", true);
    while let Some(event) = events.next().await.transpose()? {
        println!("{} {}", event.time, event.tag);
    }
    Ok(())
}
