//! The session to one warm interpreter. `cli/ansible/host/interpreter.py` is the other end, and describes the protocol.

use std::time::Duration;

use futures::FutureExt;
use leasehand_client::{Client, Ssh, SshInput, SshOutput, SshUpdate, Stream};
use tokio::io::AsyncWrite;

use super::command::Launcher;
use super::protocol::{Login, Message, send};
use crate::commands::ssh::status;
use crate::exit::{Code, Failure, Kind};

const SOURCE: &str = include_str!("../../../../ansible/host/interpreter.py");
const GREETING: &[u8] = b"leasehand interpreter ready\n";
/// What a shell's profile may print before that.
const MAX_NOISE: usize = 64 << 10;
const STALE: &[u8] = b"999";
const TOKEN_BYTES: usize = 32;
/// A token and a status.
const TRAILER_BYTES: usize = TOKEN_BYTES + 3;
const CLOSE_WITHIN: Duration = Duration::from_secs(2);

/// Dropping it cancels its session, which ends a task that is running with all its processes.
pub struct Interpreter {
    host: String,
    input: SshInput,
    output: SshOutput,
}

/// What has become of one request.
pub enum Ran {
    /// With this status. The interpreter is ready for the next.
    Done(u8, Box<Interpreter>),
    /// The same, but the interpreter has ended with it.
    Last(u8),
    /// Nothing was run, and the interpreter has ended.
    Stale,
}

impl Interpreter {
    /// None if it cannot be had, though the host may well run tasks in the ordinary way.
    pub async fn start(client: &Client, ssh: Ssh, host: &str, launcher: &Launcher) -> Result<Option<Self>, Failure> {
        let (command, program) = launcher.start(SOURCE, &[]);
        let (input, output) = client.ssh(ssh.command(command)).await?;
        let (mut interpreter, mut printed) = (Interpreter { host: host.to_owned(), input, output }, Vec::new());
        interpreter.input.write(program).await;
        while !printed.ends_with(GREETING) {
            match interpreter.next().await? {
                SshUpdate::Output(Stream::Stdout, data) if printed.len() < MAX_NOISE => printed.extend(data),
                // A recording is to show each task's command and output, and not our protocol.
                SshUpdate::Output(Stream::Stdout, _) | SshUpdate::Recorded(_) => {
                    interpreter.close().await;
                    return Ok(None);
                }
                SshUpdate::Finished(job) => return status(host, &job).map(|_| None),
                _ => {}
            }
        }
        Ok(Some(interpreter))
    }

    /// False if its session has ended while it was idle, as with a restart of the agent.
    pub fn is_alive(&mut self) -> bool {
        loop {
            match self.output.next().now_or_never() {
                None => return true,
                Some(Some(Ok(SshUpdate::Output(..)))) => {}
                Some(_) => return false,
            }
        }
    }

    /// Runs shell code on `data`, or without any the Python program in `data`. Its output goes to `caller`.
    pub async fn run(
        mut self,
        script: &str,
        data: &[u8],
        caller: &mut (impl AsyncWrite + Unpin),
    ) -> Result<Ran, Failure> {
        let mut random = [0; TOKEN_BYTES / 2];
        aws_lc_rs::rand::fill(&mut random).map_err(Failure::internal)?;
        let token = hex::encode(random);
        let head = format!("{token} {:010} {:010}\n{script}", script.len(), data.len());
        // It reads the whole request before it prints anything, so this cannot wait for us to read.
        self.input.write([head.as_bytes(), data].concat()).await;

        // The end of each stream is held back, since it may be the start of the trailer.
        let mut held = [Vec::new(), Vec::new()];
        let message = |index| if index == 0 { Message::Stdout } else { Message::Stderr };
        let is_closed = |tail: &Vec<u8>| tail.len() == TRAILER_BYTES && tail.starts_with(token.as_bytes());
        while !held.iter().all(is_closed) {
            match self.next().await? {
                SshUpdate::Output(stream, data) => {
                    let index = usize::from(stream == Stream::Stderr);
                    held[index].extend(data);
                    let sure = held[index].len().saturating_sub(TRAILER_BYTES);
                    if sure > 0 {
                        send(caller, &message(index), held[index].drain(..sure).as_slice()).await?;
                    }
                }
                SshUpdate::Finished(job) => {
                    for (index, rest) in held.iter().enumerate() {
                        send(caller, &message(index), rest).await?;
                    }
                    return status(&self.host, &job).map(Code::number).map(Ran::Last);
                }
                _ => {}
            }
        }
        let digits = &held[0][TOKEN_BYTES..];
        if digits == STALE {
            self.close().await;
            return Ok(Ran::Stale);
        }
        let code = String::from_utf8_lossy(digits).parse().map_err(Failure::internal)?;
        Ok(Ran::Done(code, Box::new(self)))
    }

    /// Lets it end by itself, so that its run succeeds.
    pub async fn close(mut self) {
        let end = async {
            self.input.close().await;
            while self.output.next().await.is_some() {}
        };
        _ = tokio::time::timeout(CLOSE_WITHIN, end).await;
    }

    async fn next(&mut self) -> Result<SshUpdate, Failure> {
        let ended = || Failure::new(Kind::Disconnected, "the session ended without a result");
        Ok(self.output.next().await.ok_or_else(ended)??)
    }
}

impl Login {
    pub fn session(&self, override_reason: &str) -> Ssh {
        let ssh = Ssh::new(&self.host).user(&self.user).override_reason(override_reason);
        let ssh = self.wait.into_iter().fold(ssh, Ssh::wait);
        self.environment.iter().fold(ssh, |ssh, (name, value)| ssh.env(name, value))
    }
}
