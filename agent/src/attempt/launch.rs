//! Journals a new attempt, and starts its supervisor.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use leasehand_model::features;
use leasehand_model::link::{Start, Task};
use leasehand_model::{Content, Ending};
use leasehand_proto::Wire;
use leasehand_tree::sync::CacheFile;
use prost::Message;
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use tokio::net::UnixStream;

use super::Attempt;
use super::ssh::SshSession;
use super::supervisor_socket::SupervisorSocket;
use super::sync_proxy::SyncProxy;
use crate::journal::{self, RESERVE_LIMIT};
use crate::messages::{Assignment, AttemptSpec, AttemptStatus};
use crate::supervisor::Supervisor;
use crate::{clock, disk, spool};

/// What the agent does for a job while it runs.
enum Service {
    None,
    Sync(SyncProxy),
    Save(UnixStream),
    Ssh(Box<SshSession>),
}

impl Attempt {
    /// Fetches the job's input, starts the job, and returns its final status.
    ///
    /// Nothing is journalled until the input is here. An agent that restarts meanwhile does not know the attempt, and
    /// is sent the order again.
    pub(super) async fn launch(self: &Arc<Self>, mut start: Start) -> AttemptStatus {
        tracing::debug!(attempt = %self.id, "starting");
        let waiting = AttemptSpec::of(&start, clock::now());
        let (stdin, service) = tokio::select! {
            biased;
            ending = self.wait_for_abort(&waiting) => return AttemptStatus::ended(ending, false, ""),
            ready = self.prepare_input(&mut start) => match ready {
                Ok(ready) => ready,
                Err(cause) => return AttemptStatus::ended(Ending::NotStarted, false, &cause),
            },
        };
        let attempt = self.clone();
        match disk::run(move || attempt.spawn(start, stdin)).await {
            Ok((spec, socket, supervisor)) => {
                let chunk = spool::chunk_size(spec.spool_limit);
                self.state.send_modify(|state| state.outputs.iter_mut().for_each(|output| output.chunk = chunk));
                let connection = SupervisorSocket::new(socket).ok();
                let job = async {
                    let status = self.supervise(&spec, connection, supervisor.process).await;
                    self.context.supervisors.keep(supervisor);
                    status
                };
                match service {
                    Service::None => job.await,
                    Service::Ssh(session) => Box::pin(self.run_ssh_session(*session, job)).await,
                    Service::Sync(proxy) => while_serving(job, Box::pin(self.serve_sync(proxy))).await,
                    Service::Save(socket) => while_serving(job, Box::pin(self.serve_save(socket))).await,
                }
            }
            Err(error) => {
                AttemptStatus::ended(Ending::NotStarted, false, &format!("the agent cannot start a job: {error}"))
            }
        }
    }

    /// Returns when an attempt that has not started yet is killed, times out or loses its lease.
    async fn wait_for_abort(&self, spec: &AttemptSpec) -> Ending {
        let mut lease = self.context.lease.subscribe();
        loop {
            if let Some(ending) = self.state.borrow().kill {
                return ending;
            }
            let expiry = spec.expiry(*lease.borrow_and_update());
            tokio::select! {
                () = self.until(|state| state.kill.is_some()) => {}
                _ = lease.changed() => {}
                () = clock::sleep_until(expiry) => return Ending::LeaseExpired,
                () = clock::sleep_until(spec.timeout()) => return Ending::TimedOut,
            }
        }
    }

    /// Downloads or sets up what the job needs, and fills that into `start`. Returns the job's standard input, and the
    /// service that the agent must run at the other end of it. An error is the reason why the job cannot start.
    async fn prepare_input(&self, start: &mut Start) -> Result<(Option<File>, Service), String> {
        // Every field is named, so that a new one does not compile until it is decided where the host acts on it.
        let Start {
            // This function deals with these.
            requires: _,
            secrets: _,
            task: _,
            stdin: _,
            // `AttemptSpec::of` journals these, so that the supervisor and any later agent enforce them.
            attempt: _,
            timeout: _,
            grace: _,
            guarded: _,
            lost_after: _,
            // The supervisor applies these: see `child.rs`, `environment.rs` and `job.rs` there.
            argv: _,
            env: _,
            cwd: _,
            user: _,
            max_output: _,
            // `trace::begin` has taken this.
            trace: _,
        } = start;
        if let Some(missing) = features::first_missing(&start.requires, &features::names(features::KNOWN)) {
            return Err(features::upgrade_advice("this agent", missing));
        }
        if let Some(secret) = start.secrets.iter().find(|secret| secret.value.0.is_empty()) {
            return Err(format!(
                "the controller cannot decrypt secret {}: its cluster.key has changed or differs from the others', \
                 or the record is damaged; set the secret again",
                secret.name
            ));
        }
        let (mut stdin, mut service) = (None, Service::None);
        match &mut start.task {
            None => {}
            Some(Task::Reboot) if start.argv.is_empty() => start.argv = reboot(self.context.reboot_command.as_deref()),
            Some(Task::Reboot) => {}
            Some(Task::Script(script)) => {
                let text = self.script(script).await.map_err(|cause| format!("cannot provide the script: {cause}"))?;
                *script = Content::Inline(text);
            }
            Some(Task::Sync(sync)) => {
                let tree = sync.sources.first().ok_or("the sync has no source")?.tree.clone();
                let (ours, theirs) = job_socket()?;
                stdin = Some(theirs);
                // No user's job may vouch for files to another's, and a crash can lose a file's content but keep its times.
                let place =
                    [&self.context.journal.instance.boot, &start.user, &start.cwd, &sync.dest].map(String::as_str);
                let cache = CacheFile::new(self.context.digests_dir.clone(), place.join("\0").as_bytes());
                service = Service::Sync(SyncProxy::new(ours, tree, Some(cache)));
                start.stdin = None;
            }
            Some(Task::Play(play)) => {
                let tree = play.playbook.project.clone().ok_or("the playbook has no project")?;
                let certified = Box::pin(self.add_play_identity(start)).await;
                certified.map_err(|cause| format!("cannot give the playbook its identity: {cause}"))?;
                let (ours, theirs) = job_socket()?;
                stdin = Some(theirs);
                service = Service::Sync(SyncProxy::new(ours, tree, None));
                start.stdin = None;
            }
            Some(Task::Save(_)) => {
                let (ours, theirs) = job_socket()?;
                stdin = Some(theirs);
                service = Service::Save(ours);
                start.stdin = None;
            }
            Some(Task::Ssh(login)) => {
                let (ours, theirs) = Box::pin(self.open_ssh_session(login)).await?;
                start.env.extend(ours.connection().map(|value| ("SSH_CONNECTION".into(), value)));
                stdin = Some(theirs.into());
                service = Service::Ssh(Box::new(ours));
                start.stdin = None;
            }
            Some(Task::Fetch(_)) => start.stdin = None,
            Some(Task::Refuse(reason)) => return Err(std::mem::take(reason)),
            Some(Task::Unknown) => return Err("this agent does not know that kind of step; upgrade it".into()),
        }
        if let Some(content) = &start.stdin {
            let file = self.file(content).await.and_then(|file| read_only(&file).map_err(|error| error.to_string()));
            stdin = Some(file.map_err(|cause| format!("cannot provide the job's standard input: {cause}"))?);
        }
        if start.stdin.is_some() || matches!(start.task, Some(Task::Script(_) | Task::Ssh(_) | Task::Play(_))) {
            // A download can outlast the lease that the order came under, and nothing starts without one.
            let _ =
                self.context.lease.subscribe().wait_for(|lease| clock::now() < lease.deadline(Duration::ZERO)).await;
        }
        Ok((stdin, service))
    }

    async fn script(&self, content: &Content) -> Result<Bytes, String> {
        if let Content::Inline(text) = content {
            return Ok(text.clone());
        }
        let (mut file, mut text) = (self.file(content).await?, Vec::new());
        disk::run(move || file.read_to_end(&mut text).map(|_| text.into())).await.map_err(|error| error.to_string())
    }

    async fn file(&self, content: &Content) -> Result<File, String> {
        match content {
            Content::Inline(bytes) => memory_file(bytes).map_err(|error| error.to_string()),
            Content::Uploaded(upload) => self.download(upload).await.map_err(|error| error.to_string()),
        }
    }

    /// Journals the attempt, and then hands it to a supervisor. It blocks, so it must be called through `disk::run`.
    fn spawn(&self, mut start: Start, stdin: Option<File>) -> io::Result<(AttemptSpec, OwnedFd, Supervisor)> {
        let context = &self.context;
        let mut spec = AttemptSpec {
            boot: context.journal.instance.boot.clone(),
            directory: context.journal.instance.directory.clone(),
            marker: format!("leasehand-output-{}", journal::random_id()),
            spool_limit: context.spool_limit,
            ..AttemptSpec::of(&start, clock::now())
        };
        let (entry, listener) = context.journal.begin(self.id, &spec)?;
        let entry = self.entry.get_or_init(|| entry);
        if context.journal.is_in_memory(entry) {
            spec.spool_limit = spec.spool_limit.min(RESERVE_LIMIT);
        }
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let (ours, theirs) = rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
        start.stdin = None;
        for (name, value) in &context.job_env {
            start.env.entry(name.clone()).or_insert_with(|| value.clone());
        }
        let user = start.user.clone();
        let assignment = Assignment {
            start: start.to_wire(),
            spec,
            lease: (*context.lease.borrow()).into(),
            home: entry.home.as_os_str().as_bytes().into(),
            reserve: entry.reserve.as_ref().map(|dir| dir.as_os_str().as_bytes().into()).unwrap_or_default(),
            open_files: context.open_files,
        };
        let stdin = match stdin {
            Some(file) => file,
            None => File::open("/dev/null")?,
        };
        let passed = memory_file(&assignment.encode_to_vec())?;
        let supervisor = context.supervisors.assign(
            self.id,
            &user,
            [stdin.as_fd(), listener.as_fd(), theirs.as_fd(), passed.as_fd()],
        )?;
        *self.lock_listener() = Some(listener);
        Ok((assignment.spec, ours, supervisor))
    }
}

/// If serving fails, the socket closes and the job fails with its own message. So the result always comes from the job.
async fn while_serving(job: impl Future<Output = AttemptStatus>, serving: impl Future) -> AttemptStatus {
    let serving = async {
        serving.await;
        std::future::pending().await
    };
    tokio::select! {
        status = job => status,
        status = serving => status,
    }
}

/// The agent's end of a socket, and the other end as a job's standard input.
fn job_socket() -> Result<(UnixStream, File), String> {
    let pair = std::os::unix::net::UnixStream::pair().and_then(|(ours, theirs)| {
        ours.set_nonblocking(true)?;
        Ok((UnixStream::from_std(ours)?, OwnedFd::from(theirs).into()))
    });
    pair.map_err(|error| format!("cannot make a socket: {error}"))
}

fn reboot(command: Option<&str>) -> Vec<String> {
    command.map_or_else(|| vec!["reboot".into()], |text| vec!["/bin/sh".into(), "-c".into(), text.into()])
}

/// A file in memory that nobody can change, even by opening it again through /proc.
fn memory_file(bytes: &[u8]) -> io::Result<File> {
    let mut file = File::from(rustix::fs::memfd_create(c"leasehand", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
    file.write_all(bytes)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL)?;
    file.rewind()?;
    Ok(file)
}

/// The descriptor that filled a job's input is open for writing. With that, the job could fill the agent's disk or
/// memory in the agent's name, past any quota of its own. A file with no name can be opened again only through /proc.
fn read_only(file: &File) -> io::Result<File> {
    File::open(format!("/proc/self/fd/{}", file.as_raw_fd()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_default_reboot_command_is_left_to_the_jobs_path() {
        assert_eq!(super::reboot(None), ["reboot"]);
    }
}
