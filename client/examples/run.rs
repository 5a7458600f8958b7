//! Runs a command on some hosts and reports each job as it ends.
//!
//! With `leasehand dev` running in another terminal:
//!
//!     cargo run -p leasehand-client --example run -- all uname -a

use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use leasehand_client::{Client, Error, EventKind, Result, RunState, Step, Update, Workflow};

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let mut arguments = std::env::args().skip(1);
    let (Some(target), Some(program)) = (arguments.next(), arguments.next()) else {
        eprintln!("usage: run TARGET PROGRAM [ARGUMENT]...");
        return ExitCode::from(2);
    };
    let mut step = Step::exec([program].into_iter().chain(arguments));
    step.timeout = Some(Duration::from_secs(60));
    match run(Workflow::new(target, step)).await {
        Ok(RunState::Succeeded) => ExitCode::SUCCESS,
        Ok(_) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::from(2)
        }
    }
}

async fn run(workflow: Workflow) -> Result<RunState> {
    let client = Client::connect().await?;
    let run = client.submit(workflow).await?.run;
    let mut follower = client.follow(run);
    while let Some(update) = follower.next().await {
        match update? {
            Update::Output(chunk) => std::io::stdout().write_all(&chunk.data).map_err(Error::Io)?,
            Update::Event(event) if event.kind == EventKind::JobFinished => {
                eprintln!("{}: {}", event.tag, event.job.unwrap_or_default().state);
            }
            _ => {}
        }
    }
    Ok(client.run(&run.to_string()).await?.state)
}
