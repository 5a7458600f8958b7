//! The Leasehand agent: it dials a controller, holds the host's lease, and runs jobs under supervisors that outlive it.
//!
//! The crate is the code of two kinds of process. In the agent, each of these modules imports only those after it:
//!
//! 1. `link` keeps a control stream open to some controller.
//! 2. `manager` feeds [`leasehand_model::agent`], which makes the decisions, and carries them out.
//! 3. `attempt` is one task for each attempt. It starts or adopts a supervisor, uploads the output and reports the
//!    result.
//! 4. `bulk` is the second connection, for output and downloads.
//! 5. `identity` and `address_book` hold the host's credentials and the controllers' addresses.
//!
//! `supervisor` is the other process, which forks the job and enforces its time-out and lease. The two share a
//! `journal` entry with its `spool`, and exchange `messages` over a socket.
//!
//! The agent's runtime has one thread, which also sends the heartbeats. Anything that can block goes through
//! `disk::run`, or a slow disk could cost the host its lease.

pub mod daemon;
pub mod emit;
pub mod play;

mod address_book;
mod args;
mod attempt;
mod bulk;
mod children;
mod clock;
mod disk;
mod drain;
mod error;
mod facts;
mod fd_passing;
mod identity;
mod journal;
mod link;
mod manager;
mod messages;
mod process_tree;
mod relay;
mod save_protocol;
mod spool;
mod ssh_stdio;
mod state_dir;
mod supervisor;
mod sync_protocol;
mod upload_pace;
mod users;

use std::convert::Infallible;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use leasehand_model::limits::MAX_SLOTS;
use leasehand_transport::Proxy;
use tokio::signal::unix::{SignalKind, signal};

pub use address_book::AddressBook;
pub use args::{Args, Cli, Command};

use crate::error::Fatal;
use crate::facts::Facts;
use crate::journal::Journal;
use crate::link::ControlLink;
use crate::manager::AttemptManager;
use crate::relay::Relay;
use crate::state_dir::StateDir;

/// How long a stop waits for a spawn or a write that is under way.
const STOP_WAIT: Duration = Duration::from_secs(2);
/// How long the first attach waits for facts programs. With jobs to look after, whose lease is running, it is brief.
const FACTS_WAIT: Duration = Duration::from_secs(2);
const FACTS_WAIT_WITH_JOBS: Duration = Duration::from_millis(100);

/// Runs an agent in the foreground until TERM or INT. Jobs carry on after it returns.
/// With a subcommand, it runs that instead.
///
/// The process must do nothing else: the agent reaps all its children, and runs its binary again for each supervisor.
pub fn run(args: Args) -> ExitCode {
    if let Some(Command::Emit(emit)) = args.command {
        return emit::run(emit, args.dir);
    }
    leasehand_telemetry::start("leasehand-agent", Some(args.log.log_format));
    let stopped = claim_and_serve(&args);
    leasehand_telemetry::flush();
    match stopped {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if leasehand_telemetry::log_fatal(&error.to_string()) => ExitCode::FAILURE,
        Err(error) => {
            // Whatever the log level, whoever started the agent must learn why it stopped.
            let _ = std::io::Write::write_all(&mut std::io::stderr(), format!("error: {error}\n").as_bytes());
            ExitCode::FAILURE
        }
    }
}

/// Call this first in `main`. It returns unless an agent started this process as a supervisor.
///
/// # Safety
///
/// The process must have no other thread, and nothing in it may own a descriptor above 2.
#[allow(unsafe_code)]
pub unsafe fn dispatch_supervisor() {
    // SAFETY: the caller has no other thread.
    unsafe { users::confine_static_libc() };
    leasehand_model::contain::abort_on_other_panics();
    if std::env::args_os().next().is_some_and(|name| name == supervisor::NAME) {
        // SAFETY: the caller has no other thread, and owns no descriptor.
        std::process::exit(i32::from(unsafe { supervisor::main() }.is_err()));
    }
}

fn claim_and_serve(args: &Args) -> Result<(), Fatal> {
    let state = StateDir::claim(args.dir.as_deref().ok_or(Fatal::NoDirectory)?)?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(disk::BLOCKING_THREADS)
        .build()
        .map_err(|error| Fatal::System("start the runtime", error))?;
    let stopped = runtime.block_on(async {
        let catch = |kind| signal(kind).map_err(|error| Fatal::System("catch signals", error));
        let (mut term, mut int) = (catch(SignalKind::terminate())?, catch(SignalKind::interrupt())?);
        let exits = children::exits();
        tokio::select! {
            _ = term.recv() => {}
            _ = int.recv() => {}
            () = children::reap(catch(SignalKind::child())?, &exits) => {}
            Err(error) = serve(&state.path, args, exits.clone()) => return Err(error),
        }
        tracing::info!("stopping; running jobs carry on");
        Ok(())
    });
    // The directory stays locked meanwhile, so that the next agent does not read a journal that is being written.
    runtime.shutdown_timeout(STOP_WAIT);
    stopped
}

async fn serve(dir: &Path, args: &Args, exits: children::Exits) -> Result<Infallible, Fatal> {
    let proxy = Proxy::parse(args.proxy.as_deref().unwrap_or_default())?;
    let boot = facts::boot_id()?;
    let facts = Arc::new(Facts::new(&boot, dir.into(), args.facts_dir.clone(), exits));
    supervisor::warn_of_mistakes_in_login_files();
    let slots = args.slots.unwrap_or_else(|| (4 * facts::cpus()).clamp(16, MAX_SLOTS));
    let mut manager = AttemptManager::open(Journal::open(dir, boot)?, dir.into(), args).await?;
    let mut tasks = tokio::task::JoinSet::new();
    if let Some(socket) = emit::Socket::bind(dir, args.emit_group.as_deref())? {
        tasks.spawn(socket.serve(manager.context.bulk.clone()));
    }
    let context = manager.context.clone();
    tasks.spawn(async move {
        tokio::join!(context.supervisors.release_when_idle(), context.journal.remove_spares_when_idle());
    });
    let watched = facts.clone();
    tasks.spawn(async move { watched.keep_current().await });
    let relay = args.relay.as_deref().map(|address| Relay::start(address, proxy.clone())).transpose()?;
    let link = manager.run_until(ControlLink::prepare(dir.into(), args, proxy, relay)).await??;
    let patience = if manager.has_attempts() { FACTS_WAIT_WITH_JOBS } else { FACTS_WAIT };
    manager.run_until(facts.wait_until_gathered(patience)).await?;
    link.serve(&mut manager, slots, &facts).await
}
