//! `-L`, `-W` and `-N`: one session that runs no shell, and carries every forwarded connection.

use std::convert::Infallible;
use std::net::TcpListener as BoundPort;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::{self, FuturesUnordered};
use leasehand_client::{Error, Job, SshUpdate, Stream, Tunnel, TunnelSession};
use leasehand_model::limits::MAX_TUNNEL_CONNECTIONS;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};

use super::forward::Forward;
use super::options::Options;
use super::stdio::{self, Printer};
use crate::console::{Console, Tone};
use crate::context::Context;
use crate::exit::{Failure, Kind};
use crate::follow::approvals;

/// How long a tunnel gets to end of itself, after which its run is cancelled.
const CLOSE_WITHIN: Duration = Duration::from_secs(2);
/// The same for `-W`, whose last input may still be on its way.
const FINISH_WITHIN: Duration = Duration::from_secs(60);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const PIPE_BYTES: usize = 64 << 10;

/// The tunnel of one command line, with its local ports.
pub struct Forwarder<'a> {
    options: &'a Options,
    /// None if ssh is to be quiet.
    console: Option<&'a Console>,
    listeners: Vec<(TcpListener, &'a str)>,
    tunnel: Tunnel,
    session: TunnelSession,
}

impl<'a> Forwarder<'a> {
    /// None if the command line asks for no tunnel. The ports are bound first, so that one which is taken makes no run.
    pub async fn open(cx: &'a Context, options: &'a Options) -> Result<Option<Forwarder<'a>>, Failure> {
        let named = options.forwards.iter().map(|forward| &forward.destination).chain(&options.stdio_forward);
        let destinations = Vec::from_iter(std::collections::BTreeSet::from_iter(named.cloned()));
        if destinations.is_empty() && !options.no_command {
            return Ok(None);
        }
        let (console, mut listeners) = ((!options.quiet).then_some(&cx.console), Vec::new());
        for forward in &options.forwards {
            let bound = listen(forward, options.gateway_ports)?;
            if let (0, Some(console), Ok(address)) = (forward.port, console, bound[0].local_addr()) {
                console.note(Tone::Plain, format_args!("forwarding {address} to {}", forward.destination));
                console.flush().await?;
            }
            listeners.extend(bound.into_iter().map(|listener| (listener, forward.destination.as_str())));
        }
        let (tunnel, session) = match cx.local.get() {
            Some(client) => client.tunnel(super::describe(options), destinations).await?,
            None => super::builder(cx, options).tunnel(super::describe(options), destinations).await?,
        };
        Ok(Some(Forwarder { options, console, listeners, tunnel, session }))
    }

    /// Forwards connections. It returns when that of `-W` has ended, and fails if the session does first.
    pub async fn serve(&mut self) -> Result<(), Failure> {
        let Forwarder { options, console, listeners, tunnel, session } = self;
        let forwarding = async {
            match &options.stdio_forward {
                Some(destination) => forward_stdio(tunnel, destination).await,
                None => match forward_ports(tunnel, listeners, *console).await {},
            }
        };
        let mut watching = std::pin::pin!(watch(session, *console));
        let ended = tokio::select! {
            ended = &mut watching => ended,
            forwarded = forwarding => match forwarded {
                // A connection breaks off with its session, whose end says why.
                Err(failure) if failure.kind() == Kind::Disconnected => timeout(CLOSE_WITHIN, watching).await.map_err(|_| failure)?,
                other => return other,
            },
        };
        Err(super::fault(&options.host, &ended?))
    }

    /// Lets the run end as a success, if the host answers soon.
    pub async fn close(mut self, has_finished: bool) {
        self.session.close();
        _ = timeout(if has_finished { FINISH_WITHIN } else { CLOSE_WITHIN }, watch(&mut self.session, None)).await;
    }
}

/// As in ssh, loopback is both of its addresses, if this machine has IPv6.
fn listen(Forward { address, port, .. }: &Forward, gateway_ports: bool) -> Result<Vec<TcpListener>, Failure> {
    let bind = |address: &str, port: u16| {
        let bound = BoundPort::bind((address, port))?;
        bound.set_nonblocking(true)?;
        TcpListener::from_std(bound)
    };
    let (first, second) = match address.as_deref() {
        None if !gateway_ports => ("127.0.0.1", Some("::1")),
        Some("localhost") => ("127.0.0.1", Some("::1")),
        None | Some("" | "*") => ("0.0.0.0", None),
        Some(address) => (address, None),
    };
    let unusable = |error| Failure::invalid(format_args!("-L: cannot listen on port {port} of {first}: {error}"));
    let listener = bind(first, *port).map_err(unusable)?;
    let port = listener.local_addr().map_err(unusable)?.port();
    Ok([listener].into_iter().chain(second.and_then(|address| bind(address, port).ok())).collect())
}

async fn forward_ports(tunnel: &Tunnel, listeners: &[(TcpListener, &str)], console: Option<&Console>) -> Infallible {
    let mut arrivals = stream::select_all(listeners.iter().map(|(listener, destination)| {
        stream::poll_fn(move |context| listener.poll_accept(context).map(|accepted| Some((accepted, *destination))))
    }));
    let mut open = FuturesUnordered::new();
    loop {
        tokio::select! {
            Some((accepted, destination)) = arrivals.next(), if open.len() < MAX_TUNNEL_CONNECTIONS as usize => match accepted {
                Ok((socket, _)) => {
                    _ = socket.set_nodelay(true);
                    open.push(tunnel.forward(destination, socket));
                }
                Err(_) => sleep(ACCEPT_PAUSE).await,
            },
            Some(ended) = open.next() => if let (Err(Error::Unavailable(cause)), Some(console)) = (ended, console) {
                console.note(Tone::Warning, cause);
                _ = console.flush().await;
            },
            else => std::future::pending().await,
        }
    }
}

async fn forward_stdio(tunnel: &Tunnel, destination: &str) -> Result<(), Failure> {
    let (near, far) = tokio::io::duplex(PIPE_BYTES);
    let (mut reader, mut writer) = tokio::io::split(near);
    let feed = async {
        let mut pieces = stdio::read_stdin();
        while let Some(piece) = pieces.recv().await
            && writer.write_all(&piece).await.is_ok()
        {}
        _ = writer.shutdown().await;
        std::future::pending().await
    };
    let print = async {
        let (mut printer, mut buffer) = (Printer::default(), vec![0; PIPE_BYTES]);
        while let length @ 1.. = reader.read(&mut buffer).await? {
            printer.print(Stream::Stdout, buffer[..length].to_vec().into()).await?;
        }
        printer.finish().await?;
        // Whoever reads must learn that the destination has ended its side, while they may still be writing.
        Ok::<_, Failure>(stdio::close_stdout()?)
    };
    let forward = async { Ok(tunnel.forward(destination, far).await) };
    tokio::select! {
        ended = async { tokio::try_join!(forward, print) } => Ok(ended?.0?),
        never = feed => never,
    }
}

/// Tells of approvals and of the host's errors, until the session ends.
async fn watch(session: &mut TunnelSession, console: Option<&Console>) -> Result<Job, Failure> {
    loop {
        match (session.next().await.ok_or_else(|| Failure::internal("the session ended without a result"))??, console) {
            (SshUpdate::Finished(job), _) => return Ok(*job),
            (SshUpdate::Approval(approval), Some(console)) => approvals::note(console, session.run(), &approval),
            (SshUpdate::Output(_, text), Some(console)) => {
                console.note(Tone::Warning, String::from_utf8_lossy(&text).trim())
            }
            _ => {}
        }
        if let Some(console) = console {
            _ = console.flush().await;
        }
    }
}
