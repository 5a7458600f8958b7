//! A program of somebody else's. `scripts/test-sdks` builds it outside this workspace, beside a rustls of its own.

use std::time::Duration;

use leasehand_client::{Client, RunState, Step, Update, Workflow};

#[tokio::main(flavor = "current_thread")]
async fn main() -> leasehand_client::Result<()> {
    // This panics if the SDK has turned a second provider on.
    #[allow(deprecated)]
    rustls::ClientConfig::builder().with_root_certificates(rustls::RootCertStore::empty()).with_no_client_auth();

    let client = Client::connect().await?;
    let greet = Step::shell("echo hello from $PLACE").env("PLACE", "outside").timeout(Duration::from_secs(60));
    let run = client.submit(Workflow::new("all", greet).name("greeting").always(Step::exec(["true"]))).await?.run;
    let mut follower = client.follow(run);
    while let Some(update) = follower.next().await {
        if let Update::Output(chunk) = update? {
            print!("{}", String::from_utf8_lossy(&chunk.data));
        }
    }
    let (ended, jobs) = client.run_with_jobs(run).await?;
    assert_eq!((ended.state, ended.name.as_str(), jobs.len()), (RunState::Succeeded, "greeting", 2));
    assert_eq!(client.run(&run.to_string()[..8]).await?.id, run);
    Ok(())
}
