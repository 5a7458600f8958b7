//! Commands and shells with live streams.

use std::fmt;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures::{StreamExt, stream};
use leasehand_proto::v1::ssh_request::Body as Up;
use leasehand_proto::v1::ssh_response::Body as Down;
use leasehand_proto::{SSH_PIECE_BYTES, Wire, v1};
use leasehand_transport::{Keepalive, explain};
use leasehand_types::features::{TUNNELS, names};
use tokio::sync::mpsc;
use tonic::{Response, Streaming};

use crate::error::{decode, is_transient};
use crate::retry::Effect;
use crate::retry_budget::RetryBudget;
use crate::runs::request_id;
use crate::session::Session;
use crate::{Approval, Client, Error, Job, Result, RunId, Stream, TerminalSize, stubs};

/// A session cannot move to another controller, so it is slow to give one up.
const KEEPALIVE: Keepalive = Keepalive { interval: Duration::from_secs(10), timeout: Duration::from_secs(20) };
const BACKLOG: usize = 4;
/// A login's certificate outlasts it by a moment, and this machine's clock may be behind the controller's.
const EXPIRY_MARGIN: Duration = Duration::from_secs(5);

/// Describes a session: one command or shell on one host, with live input and output.
///
/// It is a run like any other, but it is never retried and cannot be resumed. Its output is stored only where a
/// [policy](crate::Policy::record_sessions) says so.
///
/// ```no_run
/// use leasehand_client::{Client, Ssh, SshUpdate};
///
/// # async fn example(client: Client) -> leasehand_client::Result<()> {
/// let (input, mut output) = client.ssh(Ssh::new("db-1").user("postgres").command("psql")).await?;
/// input.write("select version();").await;
/// input.close().await;
/// while let Some(update) = output.next().await {
///     if let SshUpdate::Output(_, bytes) = update? {
///         print!("{}", String::from_utf8_lossy(&bytes));
///     }
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Ssh(pub(crate) v1::SshStart);

/// The way into a session. Dropping it is not the end of input; [`close`](Self::close) is.
///
/// Once the session is over, whatever is sent is thrown away. [`SshOutput`] says how it ended.
#[derive(Clone, Debug)]
pub struct SshInput(mpsc::Sender<Up>);

/// What comes out of a session. Dropping it cancels the run.
pub struct SshOutput {
    run: RunId,
    messages: Option<Streaming<v1::SshResponse>>,
    /// Keeps the request open for as long as the response.
    input: Option<SshInput>,
    /// A controller closes the connection of a login that expires, and gives no reason.
    login_end: Option<SystemTime>,
}

/// One thing that a session says.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum SshUpdate {
    /// More output. A terminal's all comes as standard output.
    Output(Stream, Bytes),
    /// A request for approval has been made, or has changed. The job starts once none is pending.
    Approval(Box<Approval>),
    /// This policy has the session's output recorded. Tell the user so. It comes before any output.
    Recorded(String),
    /// The last: the job, whose attempt has the exit code if it ran.
    Finished(Box<Job>),
}

impl Client {
    /// Starts a session, on a connection of its own.
    pub async fn ssh(&self, ssh: Ssh) -> Result<(SshInput, SshOutput)> {
        ssh.open(&self.session).await
    }
}

impl Ssh {
    /// A login shell on this host, with no terminal.
    pub fn new(host: impl Into<String>) -> Ssh {
        Ssh(v1::SshStart { host: host.into(), ..Default::default() })
    }

    /// Text for the user's own shell to run.
    pub fn command(self, command: impl Into<String>) -> Ssh {
        Ssh(v1::SshStart { command: command.into(), ..self.0 })
    }

    /// The user to run as.
    pub fn user(self, user: impl Into<String>) -> Ssh {
        Ssh(v1::SshStart { user: user.into(), ..self.0 })
    }

    /// Adds a variable to the environment.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Ssh {
        self.0.env.insert(name.into(), value.into());
        self
    }

    /// Gives it a terminal. Its kind is the variable `TERM`.
    pub fn terminal(self, size: TerminalSize) -> Ssh {
        Ssh(v1::SshStart { terminal: size.to_wire(), ..self.0 })
    }

    /// How long to wait for a host that is reconnecting; 30 s by default. One that is offline is not waited for.
    pub fn wait(self, wait: Duration) -> Ssh {
        Ssh(v1::SshStart { wait_ms: Some(wait.to_wire()), ..self.0 })
    }

    /// As [`Workflow::override_reason`](crate::Workflow::override_reason).
    pub fn override_reason(self, reason: impl Into<String>) -> Ssh {
        Ssh(v1::SshStart { override_reason: reason.into(), ..self.0 })
    }

    pub(crate) async fn open(self, shared: &Session) -> Result<(SshInput, SshOutput)> {
        let session = shared.with_own_connection(KEEPALIVE);
        let parent = crate::parent::enclosing_run().map(|run| run.to_string()).unwrap_or_default();
        let start = v1::SshStart { request_id: request_id(), parent, knows_recorded: true, ..self.0 };
        session.first_contact().await?;
        if start.tunnel.is_some() {
            // An older controller would drop the tunnel, and feed the connections' bytes to a shell.
            session.require(names(&[TUNNELS]), Effect::Change).await?;
        }
        let send = |channel| {
            let (input, mut waiting) = mpsc::channel(BACKLOG);
            let bodies =
                stream::iter([Up::Start(start.clone())]).chain(stream::poll_fn(move |cx| waiting.poll_recv(cx)));
            let requests = bodies.map(|body| v1::SshRequest { body: Some(body) });
            session.with_timeout(async move {
                let (headers, mut messages, extensions) = stubs::ssh(channel).open(requests).await?.into_parts();
                let first = messages.message().await?.and_then(|message| message.body);
                Ok(Response::from_parts(headers, (SshInput(input), first, messages), extensions))
            })
        };
        let ((input, first, messages), _) =
            session.call_with_retries(Effect::Change, &mut RetryBudget::from_now(session.patience.calls), send).await?;
        let Some(Down::Run(run)) = first else { return Err(Error::malformed("it does not begin with the run")) };
        let (run, login_end) = (decode(run)?, session.login_end());
        Ok((input.clone(), SshOutput { run, messages: Some(messages), input: Some(input), login_end }))
    }
}

impl SshInput {
    /// Sends input. It waits while the job reads none, so read the output meanwhile.
    pub async fn write(&self, data: impl Into<Bytes>) {
        let mut data = data.into();
        while !data.is_empty() && self.0.send(Up::Stdin(data.split_to(data.len().min(SSH_PIECE_BYTES)))).await.is_ok() {
        }
    }

    /// Ends the input. A job with a terminal does not notice, as under ssh.
    pub async fn close(&self) {
        _ = self.0.send(Up::EndStdin(true)).await;
    }

    /// Changes the terminal's size.
    pub async fn resize(&self, size: TerminalSize) {
        _ = self.0.send(Up::Resize(size.to_wire())).await;
    }
}

impl SshOutput {
    /// The session's run.
    pub fn run(&self) -> RunId {
        self.run
    }

    /// The next update; none after [`Finished`](SshUpdate::Finished) or an error. It is safe to cancel.
    pub async fn next(&mut self) -> Option<Result<SshUpdate>> {
        let login_end = self.login_end;
        let broken = |cause: String| {
            let has_expired = login_end.is_some_and(|end| end <= SystemTime::now() + EXPIRY_MARGIN);
            let cause = if has_expired { "your login has expired; sign in again" } else { &cause };
            Error::Disconnected(format!("the session broke off: {cause}"))
        };
        let last = loop {
            break match self.messages.as_mut()?.message().await.map(|message| message.map(|message| message.body)) {
                Ok(Some(Some(Down::Stdout(data)))) => return Some(Ok(SshUpdate::Output(Stream::Stdout, data))),
                Ok(Some(Some(Down::Stderr(data)))) => return Some(Ok(SshUpdate::Output(Stream::Stderr, data))),
                Ok(Some(Some(Down::RecordedBy(policy)))) => return Some(Ok(SshUpdate::Recorded(policy))),
                Ok(Some(Some(Down::Approval(approval)))) => match decode(approval) {
                    Ok(approval) => return Some(Ok(SshUpdate::Approval(Box::new(approval)))),
                    Err(error) => Err(error),
                },
                Ok(Some(Some(Down::Finished(job)))) => decode(job).map(|job| SshUpdate::Finished(Box::new(job))),
                Ok(Some(_)) => continue,
                Ok(None) => Err(broken("the controller ended it early".to_owned())),
                Err(status) if is_transient(&status) => Err(broken(explain(&status))),
                Err(status) => Err(Error::refusal(&status)),
            };
        };
        self.messages = None;
        self.input = None;
        Some(last)
    }
}

impl fmt::Debug for SshOutput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SshOutput").field("run", &self.run).finish_non_exhaustive()
    }
}
