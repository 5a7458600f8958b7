//! `leasehand ssh`: stands in for ssh, for people and for the programs that call it.

mod forward;
mod gate;
pub mod options;
pub mod stdio;
mod terminal;
mod tunnel;

use std::ffi::OsString;
use std::io::IsTerminal;
use std::path::Path;

use leasehand_client::{ClientBuilder, Ending, Job, Ssh, SshInput, SshOutput, SshUpdate};
use tokio::signal::unix::SignalKind;

use self::gate::Gate;
use self::options::{Options, Request, Tty};
use self::stdio::Printer;
use self::terminal::Escape;
use self::tunnel::Forwarder;
use super::ansible::addresses;
use super::ansible::warm::{self, Outcome};
use crate::console::{Console, Tone};
use crate::context::Context;
use crate::exit::{Code, Failure, Kind};
use crate::signals::{self, StopSignals};

const SUMMARY: &str = "Run a command or a shell on one host, as ssh would";
const USAGE: &str = "leasehand ssh [SSH OPTIONS] [USER@]HOST [SSH OPTIONS] [COMMAND]...";
const EXAMPLES: &str = "\
Examples:
  leasehand ssh web-1
  leasehand ssh -t postgres@db-1 psql
  leasehand ssh -N -L 5432:localhost:5432 db-1
  rsync -a -e 'leasehand ssh' site/ web-1:/srv/site/

It is also what the binary does when called through a link named `ssh`. It exits with the command's status, or with 255
if the host is unreachable or lost. On a terminal, Enter ~ . ends the session.

It honours -l, -t, -T, -n, -e, -q, -s sftp, -L, -W, -N, -g, and -o with User, HostName, RequestTTY, RemoteCommand,
StdinNull, SetEnv, SendEnv, EscapeChar, ConnectTimeout or LocalForward. It refuses -R, -D and the forwarding of agents, and
ignores what only concerns ssh's own connection.
Options, --profile and --controller among them, go before or after the host, and end at the command or at --.

Under a policy the session waits for its approval. An admin gets past that with --override REASON.";

/// How `leasehand ansible` hands its `--override` on to the sessions that Ansible opens.
pub const OVERRIDE_VARIABLE: &str = "LEASEHAND_SSH_OVERRIDE";

/// What ssh exits with when the fault is not the command's.
const FAULT: Code = Code::Foreign(255);

#[derive(clap::Args)]
#[command(about = SUMMARY, override_usage = USAGE, after_help = EXAMPLES, disable_help_flag = true)]
pub struct Args {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true, hide = true)]
    words: Vec<OsString>,
}

impl Args {
    /// Takes the words as they are, if the binary is called through a link or `ssh` comes first.
    pub fn direct(given: &[OsString]) -> Option<Args> {
        let name = Path::new(given.first()?).file_name()?;
        let skip = if name == "ssh" || name == "leasehand-ssh" { 1 } else { (given.get(1)? == "ssh").then_some(2)? };
        Some(Args { words: given[skip..].to_vec() })
    }
}

pub async fn run(cx: &Context, args: Args) -> Code {
    let done = match options::parse(args.words) {
        Ok(Request::Session(options)) => open(cx, *options).await,
        Ok(Request::Reset(mut options)) => match resolve(&mut options) {
            Ok(()) => warm::reset(&options).await.map(|()| Code::Success),
            Err(failure) => Err(failure),
        },
        Ok(Request::Describe(options)) => {
            [format!("hostname {}", options.host), format!("user {}", options.user)]
                .iter()
                .for_each(|line| cx.console.say(line));
            Ok(Code::Success)
        }
        Ok(Request::Help) => {
            format!("{SUMMARY}\n\nUsage: {USAGE}\n\n{EXAMPLES}").lines().for_each(|line| cx.console.say(line));
            Ok(Code::Success)
        }
        Ok(Request::Version) => {
            cx.console.note(Tone::Plain, concat!("leasehand ", env!("CARGO_PKG_VERSION")));
            Ok(Code::Success)
        }
        Ok(Request::Nothing) => Ok(Code::Success),
        Err(problem) => Err(Failure::new(Kind::Usage, problem)),
    };
    done.unwrap_or_else(|failure| {
        failure.report(&cx.console, false);
        FAULT
    })
}

async fn open(cx: &Context, mut options: Options) -> Result<Code, Failure> {
    resolve(&mut options)?;
    match warm::offer(&options).await? {
        Outcome::Done(code) => Ok(code),
        Outcome::Declined(input) => tokio::select! {
            ended = with_tunnel(cx, &options, input) => ended,
            failure = warm::end_of_ansible() => Err(failure),
        },
    }
}

fn resolve(options: &mut Options) -> Result<(), Failure> {
    if let Some(name) = addresses::host_at(&options.host, &options.port)? {
        options.host = name;
    }
    Ok(())
}

/// A command and a tunnel are a session each, and the end of either ends the other.
async fn with_tunnel(cx: &Context, options: &Options, input: Vec<u8>) -> Result<Code, Failure> {
    let Some(mut forwarder) = Forwarder::open(cx, options).await? else { return session(cx, options, input).await };
    let (has_command, mut stops) = (!options.no_command && options.stdio_forward.is_none(), StopSignals::new()?);
    let (ended, has_finished) = tokio::select! {
        served = forwarder.serve() => match served {
            Ok(()) => (Ok(Code::Success), true),
            Err(failure) => (Err(failure), false),
        },
        ended = session(cx, options, input), if has_command => (ended, false),
        // That is how a tunnel is meant to end.
        () = stops.next(true), if !has_command => (Ok(Code::Success), false),
    };
    tokio::select! {
        () = forwarder.close(has_finished) => {}
        () = stops.next(true), if has_finished => {}
    }
    ended
}

/// What a command and a tunnel have in common.
fn describe(options: &Options) -> Ssh {
    let reason = options.override_reason.clone().or(std::env::var(OVERRIDE_VARIABLE).ok()).unwrap_or_default();
    options
        .connect_timeout
        .into_iter()
        .fold(Ssh::new(&options.host).user(&options.user), Ssh::wait)
        .override_reason(reason)
}

fn builder(cx: &Context, options: &Options) -> ClientBuilder {
    let builder = options.profile.iter().fold(cx.builder(), |builder, dir| builder.profile(dir));
    let builder = options.proxy.iter().fold(builder, |builder, proxy| builder.proxy(proxy));
    options.controllers.iter().fold(builder, |builder, list| builder.controllers([list]))
}

/// `taken` is the start of standard input, which has been read already.
async fn session(cx: &Context, options: &Options, taken: Vec<u8>) -> Result<Code, Failure> {
    let interactive = !options.no_stdin && std::io::stdin().is_terminal();
    let wanted = options.tty == Tty::Yes || (options.tty == Tty::Auto && options.command.is_empty());
    let has_terminal = options.tty == Tty::Force || (wanted && interactive);
    if options.tty == Tty::Yes && !has_terminal && !options.quiet {
        cx.console.note(Tone::Warning, "the command gets no terminal, because standard input is none; -tt forces one");
    }
    let mut ssh = describe(options).command(&options.command);
    if has_terminal {
        ssh = ssh.terminal(terminal::size()).env("TERM", std::env::var("TERM").unwrap_or_else(|_| "dumb".into()));
    }
    ssh = options.environment().into_iter().fold(ssh, |ssh, (name, value)| ssh.env(name, value));
    let (input, output) = match cx.local.get() {
        Some(client) => client.ssh(ssh).await?,
        None => builder(cx, options).ssh(ssh).await?,
    };
    // Signals are caught first, so that none can leave the terminal raw.
    let (mut stops, mut resizes) = (StopSignals::new()?, signals::listen(SignalKind::window_change())?);
    let mut gate = Gate::new(&cx.console, output.run(), has_terminal && interactive, options.quiet);
    let escape = options.escape.filter(|_| gate.is_raw()).map(Escape::new);
    let resize = async {
        while resizes.recv().await.is_some() {
            input.resize(terminal::size()).await;
        }
    };
    let closed = || Failure::new(Kind::Interrupted, format_args!("the session on {} is closed", options.host));
    tokio::select! {
        job = print(&cx.console, output, &mut gate) => status(&options.host, &job?),
        () = feed(&input, taken, options.no_stdin, escape) => Err(closed()),
        () = stops.next(true) => Err(closed()),
        () = resize, if has_terminal => Err(closed()),
    }
}

/// Returns only if the user escapes.
async fn feed(input: &SshInput, taken: Vec<u8>, no_stdin: bool, mut escape: Option<Escape>) {
    input.write(taken).await;
    if !no_stdin {
        let mut pieces = stdio::read_stdin();
        while let Some(mut piece) = pieces.recv().await {
            if let Some(escape) = &mut escape {
                let Some(typed) = escape.filter(&piece) else { return };
                piece = typed;
            }
            input.write(piece).await;
        }
    }
    input.close().await;
    std::future::pending().await
}

async fn print(console: &Console, mut output: SshOutput, gate: &mut Gate<'_>) -> Result<Job, Failure> {
    let mut printer = Printer::default();
    let last = loop {
        match output.next().await {
            Some(Ok(SshUpdate::Output(stream, data))) => {
                gate.open();
                printer.print(stream, data).await?;
            }
            Some(Ok(SshUpdate::Approval(approval))) => gate.observe(&approval).await,
            Some(Ok(SshUpdate::Recorded(policy))) => gate.announce_recording(console, &policy).await,
            Some(Ok(SshUpdate::Finished(job))) => break Ok(*job),
            Some(Ok(_)) => {}
            Some(Err(error)) => break Err(error.into()),
            None => break Err(Failure::internal("the session ended without a result")),
        }
    };
    printer.finish().await?;
    last
}

pub fn status(host: &str, job: &Job) -> Result<Code, Failure> {
    let result = job.attempts.last().and_then(|attempt| attempt.result.as_ref());
    let code = result.filter(|result| result.ending == Ending::Exited).and_then(|result| result.exit_code);
    code.map(|code| Code::Foreign(code as u8)).ok_or_else(|| fault(host, job))
}

fn fault(host: &str, job: &Job) -> Failure {
    Failure::new(Kind::Unavailable, format_args!("{host}: {}: {} (run {})", job.state, job.reason, job.run))
}
