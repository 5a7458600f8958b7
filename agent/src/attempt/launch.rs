//! Journals a new attempt, and starts its supervisor.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use leasehand_model::link::Start;
use leasehand_model::{Content, Ending};
use leasehand_proto::Wire;
use prost::Message;
use rustix::fs::MemfdFlags;
use rustix::process::{Resource, Rlimit};

use super::Attempt;
use super::tether::Tether;
use crate::journal::{self, RESERVE_LIMIT};
use crate::messages::{Plan, Status, Terms};
use crate::tree::Process;
use crate::{clock, disk, spool, supervisor};

/// The only variables of the agent's that a supervisor, and so a job, gets to see.
const INHERITED: [&str; 3] = ["PATH", "LANG", "TZ"];

impl Attempt {
    /// Returns the attempt's last status.
    ///
    /// Nothing is journalled until the input is here. An agent that restarts meanwhile does not know the attempt, and
    /// is sent the order again.
    pub(super) async fn launch(self: &Arc<Self>, start: Start) -> Status {
        tracing::debug!(attempt = %self.id, "starting");
        let waiting = Terms::of(&start, clock::now());
        let stdin = tokio::select! {
            biased;
            ending = self.called_off(&waiting) => return Status::ended(ending, false, ""),
            ready = self.get_ready(&start) => match ready {
                Ok(stdin) => stdin,
                Err(cause) => return Status::ended(Ending::NotStarted, false, &cause),
            },
        };
        let attempt = self.clone();
        match disk::run(move || attempt.spawn(start, stdin)).await {
            Ok((terms, socket, supervisor)) => {
                let chunk = spool::chunk_size(terms.spool_limit);
                self.view.send_modify(|view| view.flows.iter_mut().for_each(|flow| flow.chunk = chunk));
                self.supervise(&terms, socket.and_then(|socket| Tether::new(socket).ok()), supervisor).await
            }
            Err(error) => Status::ended(Ending::NotStarted, false, &format!("the agent cannot start a job: {error}")),
        }
    }

    async fn called_off(&self, terms: &Terms) -> Ending {
        let mut lease = self.host.lease.subscribe();
        loop {
            if let Some(ending) = self.view.borrow().kill {
                return ending;
            }
            let expiry = terms.expiry(*lease.borrow_and_update());
            tokio::select! {
                () = self.until(|view| view.kill.is_some()) => {}
                _ = lease.changed() => {}
                () = clock::sleep_until(expiry) => return Ending::LeaseExpired,
                () = clock::sleep_until(terms.timeout()) => return Ending::TimedOut,
            }
        }
    }

    async fn get_ready(&self, start: &Start) -> Result<Option<File>, String> {
        let stdin = match &start.stdin {
            None => return Ok(None),
            Some(Content::Inline(bytes)) => memory_file(bytes).map_err(|error| error.to_string()),
            Some(Content::Uploaded(upload)) => self.download(upload).await.map_err(|error| error.to_string()),
            Some(_) => Err("it is of a kind that this agent does not know".into()),
        };
        let stdin = stdin.map_err(|cause| format!("cannot provide the job's standard input: {cause}"))?;
        // A download can outlast the lease that the order came under, and nothing starts without one.
        let _ = self.host.lease.subscribe().wait_for(|lease| clock::now() < lease.deadline(Duration::ZERO)).await;
        Ok(Some(stdin))
    }

    fn spawn(&self, mut start: Start, stdin: Option<File>) -> io::Result<(Terms, Option<OwnedFd>, Option<Process>)> {
        let host = &self.host;
        let mut terms = Terms {
            boot: host.journal.instance.boot.clone(),
            directory: host.journal.instance.directory.clone(),
            marker: format!("leasehand-output-{}", journal::random_id()),
            spool_limit: host.spool_limit,
            ..Terms::of(&start, clock::now())
        };
        let (entry, listener) = host.journal.begin(self.id, &terms)?;
        let entry = self.entry.get_or_init(|| entry);
        if host.journal.is_in_memory(entry) {
            terms.spool_limit = terms.spool_limit.min(RESERVE_LIMIT);
        }
        let socket = entry.connect()?;
        start.stdin = None;
        let plan = Plan {
            start: start.to_wire(),
            terms,
            lease: (*host.lease.borrow()).into(),
            home: entry.home.as_os_str().as_bytes().into(),
            reserve: entry.reserve.as_ref().map(|dir| dir.as_os_str().as_bytes().into()).unwrap_or_default(),
            open_files: host.open_files,
        };
        // This path works after an upgrade has replaced the binary. With no `pre_exec`, the call is a posix_spawn.
        let child = Command::new("/proc/self/exe")
            .arg0(supervisor::NAME)
            .arg(self.id.to_string())
            .env_clear()
            .envs(INHERITED.iter().filter_map(|name| Some((name, std::env::var_os(name)?))))
            .stdin(stdin.map_or_else(Stdio::null, Stdio::from))
            .stdout(listener)
            .stderr(memory_file(&plan.encode_to_vec())?)
            .spawn()?;
        Ok((plan.terms, socket, Process::of(child.id() as i32)))
    }
}

/// Lets the agent hold a socket for each of thousands of slots. Returns the limit as it was, for jobs.
pub fn raise_open_files() -> Option<u64> {
    let limit = rustix::process::getrlimit(Resource::Nofile);
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    limit.current
}

fn memory_file(bytes: &[u8]) -> io::Result<File> {
    let mut file = File::from(rustix::fs::memfd_create(c"leasehand", MemfdFlags::CLOEXEC)?);
    file.write_all(bytes)?;
    file.rewind()?;
    Ok(file)
}
