//! Applies a workflow file, and reports on it through callbacks: `cargo run --example callbacks -- FILE`.

use std::time::Duration;

use leasehand_client::files::{Overrides, load_workflow};
use leasehand_client::{Callbacks, Client, Job};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let draft = load_workflow(std::env::args_os().nth(1).ok_or("give a workflow file")?, &Overrides::default())?;
    let client = Client::connect().await?;
    let submitted = client.submit(client.freeze(draft).await?).await?;
    let callbacks = Callbacks::default()
        .on_started(|job| println!("{} started", name(job)))
        .on_progress(Duration::from_secs(1), |tick| println!("{} has run for {:.0?}", name(&tick.job), tick.spent))
        .on_output(|job, chunk| println!("{} wrote {:?}", name(job), chunk.data))
        .on_retrying(|job| println!("{} will be tried again", name(job)))
        .on_finished(|job| println!("{} {}", name(job), job.state));
    println!("the run {}", client.watch(submitted.run, callbacks).await?.state);
    Ok(())
}

fn name(job: &Job) -> String {
    format!("{} on {}", job.step, job.host.as_ref().map_or("any host", |host| host.as_str()))
}
