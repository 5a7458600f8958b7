//! `leasehand bridge`: the process through which one client of the Python package reaches its cluster.
//!
//! It holds one connection for all calls, with the SDK's failover and renewal. Being a process of its own, it leaves no
//! thread in the Python program, which can therefore fork.
//!
//! Its standard input is a Unix socket, and it ends when that is closed. For each call the package sends one byte there,
//! with one end of a new socket. On that it writes a [`Request`] as a line of JSON, and reads lines of `[KIND, VALUE]`
//! until one of the kind `end` or `error`. So a slow reader holds up no other call, and closing a socket drops its call.
//!
//! The package is installed with this very binary, so the protocol is private and has no version.

mod calls;
mod follow;

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use leasehand_client::Client;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, BufWriter, Interest};
use tokio::net::UnixStream;
use tokio::net::unix::OwnedWriteHalf;
use tokio::sync::OnceCell;

use crate::context::Context;
use crate::exit::{Code, Failure};

/// The package refuses a larger request itself.
const MAX_REQUEST_BYTES: u64 = 96 << 20;

/// Serve a client of the Python package, which starts this itself
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  leasehand bridge", hide = true)]
pub struct Args;

#[derive(Deserialize)]
struct Request {
    /// The name of the call.
    call: String,
    /// Its arguments, as the command of that name takes them.
    words: Vec<String>,
    /// Where a target's `@FILE` is looked for. Every other path is absolute.
    cwd: Option<PathBuf>,
    /// In base64: a command's standard input, a workflow's text or an event's data.
    body: Option<String>,
    #[serde(flatten)]
    updates: follow::Wanted,
}

/// The lines that answer one call. They are sent when the call ends, or when [`Answer::flush`] says so.
struct Answer(BufWriter<OwnedWriteHalf>);

impl Answer {
    async fn add(&mut self, kind: &str, value: impl Serialize) -> Result<(), Failure> {
        let mut line = serde_json::to_vec(&(kind, value)).map_err(Failure::internal)?;
        line.push(b'\n');
        Ok(self.0.write_all(&line).await?)
    }

    async fn flush(&mut self) -> Result<(), Failure> {
        Ok(self.0.flush().await?)
    }
}

struct Bridge<'a> {
    cx: &'a Context,
    client: OnceCell<Client>,
}

pub async fn run(cx: &Context) -> Result<Code, Failure> {
    // Each call takes a file here as it does in the program, and the connection needs some more.
    let files = getrlimit(Resource::Nofile);
    _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
    let unusable = |error| Failure::invalid(format!("this command is for the Python package to start ({error})"));
    let control = io::stdin().as_fd().try_clone_to_owned().and_then(adopt).map_err(unusable)?;
    let (bridge, mut calls) = (Bridge { cx, client: OnceCell::new() }, FuturesUnordered::new());
    loop {
        tokio::select! {
            received = control.async_io(Interest::READABLE, || receive(&control)) => match received.map_err(unusable)? {
                Some(sockets) => calls.extend(sockets.into_iter().map(|socket| bridge.serve(socket))),
                None => return Ok(Code::Success),
            },
            // A call's socket fails only if its reader has gone.
            Some(_) = calls.next() => {}
        }
    }
}

impl Bridge<'_> {
    async fn serve(&self, socket: OwnedFd) -> Result<(), Failure> {
        let (reader, writer) = adopt(socket)?.into_split();
        let (mut reader, mut answer, mut line) = (BufReader::new(reader), Answer(BufWriter::new(writer)), Vec::new());
        (&mut reader).take(MAX_REQUEST_BYTES).read_until(b'\n', &mut line).await?;
        let call = async {
            let request = serde_json::from_slice(&std::mem::take(&mut line)).map_err(Failure::invalid)?;
            self.answer(request, &mut answer).await
        };
        let result = tokio::select! {
            result = call => result,
            _ = reader.fill_buf() => return Ok(()),
        };
        match result {
            Ok(value) => answer.add("end", value).await?,
            Err(failure) => answer.add("error", failure.to_json()).await?,
        }
        answer.flush().await
    }

    /// A failure to connect is that call's alone, and the next call tries again.
    async fn client(&self) -> Result<&Client, Failure> {
        let connect = || self.cx.builder().controllers(&self.cx.global.controller).connect();
        Ok(self.client.get_or_try_init(connect).await?)
    }
}

fn adopt(socket: OwnedFd) -> io::Result<UnixStream> {
    let socket = std::os::unix::net::UnixStream::from(socket);
    // This fails for a terminal or a pipe, which must not be left non-blocking.
    socket.local_addr()?;
    socket.set_nonblocking(true)?;
    UnixStream::from_std(socket)
}

/// The sockets that came with the next byte. None once the package has closed its end.
fn receive(control: &UnixStream) -> io::Result<Option<Vec<OwnedFd>>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    let received = recvmsg(control, &mut [IoSliceMut::new(&mut [0])], &mut attached, RecvFlags::empty())?;
    let sockets = attached.drain().filter_map(|message| match message {
        RecvAncillaryMessage::ScmRights(sockets) => Some(sockets),
        _ => None,
    });
    Ok((received.bytes > 0).then(|| sockets.flatten().collect()))
}
