//! The options of `run` that say what to run, and the workflow that they make.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::ValueHint;
use leasehand_client::{Lock, Step, Workflow};
use leasehand_model::syntax::{Amount, Batches, SyntaxError, Window, parse_duration, parse_size};

use super::availability::Availability;
use crate::exit::{Failure, Kind};
use crate::{target, words};

const STEP_ID: &str = "run";
const JOB: &str = "The job";
const HOSTS: &str = "Hosts and batches";
const RETRIES: &str = "Retries";
const QUEUE: &str = "Queueing";

#[derive(clap::Args)]
pub struct Spec {
    /// `all`, a name or glob, LABEL=VALUE, fact.NAME=VALUE or @FILE, joined by ! (not), & (and) and | or , (or)
    target: String,
    /// Words before `--`, which are taken only to say that it is missing.
    #[arg(hide = true)]
    stray: Vec<OsString>,
    /// The program and its arguments, run with no shell
    #[arg(last = true, value_name = "PROGRAM")]
    program: Vec<OsString>,

    /// Run this text through /bin/sh, instead of a program
    #[arg(long, value_name = "TEXT", help_heading = JOB)]
    shell: Option<OsString>,
    /// A name for listings [default: the command]
    #[arg(long, help_heading = JOB)]
    name: Option<String>,
    /// End each attempt after this long [default: never]
    #[arg(long, value_name = "D", value_parser = parse_duration, help_heading = JOB)]
    timeout: Option<Duration>,
    /// The time from TERM to KILL [default: 5s]
    #[arg(long, value_name = "D", value_parser = parse_duration, help_heading = JOB)]
    grace: Option<Duration>,
    /// Set a variable; repeat for more
    #[arg(long, value_name = "K=V", help_heading = JOB)]
    env: Vec<OsString>,
    /// Set a variable to a secret, which is masked in output; repeat for more
    #[arg(long, value_name = "VAR=NAME", help_heading = JOB)]
    secret: Vec<String>,
    /// The working directory on the host
    #[arg(long, value_name = "DIR", help_heading = JOB)]
    cwd: Option<String>,
    /// The user to run as [default: the agent's]
    #[arg(long, help_heading = JOB)]
    user: Option<String>,
    /// Give every job this file as its input, or with `-` our own input [default: /dev/null]
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, help_heading = JOB)]
    pub stdin: Option<PathBuf>,
    /// Keep this much of each output stream [default: 4GiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, help_heading = JOB)]
    max_output: Option<u64>,

    /// Run on one matching host with a free slot, not on each
    #[arg(long, help_heading = HOSTS)]
    any: bool,
    /// Go through the hosts in batches: a count, 25%, or a list such as 1,10%
    #[arg(long, value_name = "N", value_parser = checked::<Batches>, help_heading = HOSTS)]
    batch: Option<String>,
    /// Stop once more than this many hosts, or this share, have failed [default: 0 when batched]
    #[arg(long, value_name = "N", value_parser = checked::<Amount>, help_heading = HOSTS)]
    max_failures: Option<String>,
    /// Wait this long for an offline host [default: it is unreachable at once]
    #[arg(long, value_name = "D", value_parser = parse_duration, help_heading = HOSTS)]
    wait_online: Option<Duration>,
    #[command(flatten, next_help_heading = HOSTS)]
    availability: Availability,
    /// Tolerate a silence this long before a job is lost [default: the host's lease]
    #[arg(long, value_name = "D", value_parser = parse_duration, help_heading = HOSTS)]
    lost_after: Option<Duration>,

    /// Try this many more times after a failure or time-out
    #[arg(long, value_name = "N", help_heading = RETRIES)]
    retries: Option<u32>,
    /// The wait before the first retry; it doubles each time, with jitter [default: 1s]
    #[arg(long, value_name = "D", value_parser = parse_duration, help_heading = RETRIES)]
    retry_delay: Option<Duration>,
    /// The longest wait between retries [default: 5m]
    #[arg(long, value_name = "D", value_parser = parse_duration, help_heading = RETRIES)]
    retry_max_delay: Option<Duration>,
    /// Retry a lost attempt too; a host then ends the job when its lease runs out
    #[arg(long, help_heading = RETRIES)]
    retry_lost: bool,

    /// Hold this cluster-wide lock during each attempt; repeat to take several at once
    #[arg(long, value_name = "NAME[:LIMIT]", help_heading = QUEUE)]
    lock: Vec<Lock>,
    /// Runs with the same run lock go one at a time
    #[arg(long, value_name = "NAME", help_heading = QUEUE)]
    run_lock: Option<String>,
    /// Higher goes first [default: 0]
    #[arg(long, value_name = "N", allow_negative_numbers = true, help_heading = QUEUE)]
    priority: Option<i32>,
    /// Start no sooner than this
    #[arg(long, value_name = "D", value_parser = parse_duration, help_heading = QUEUE)]
    delay: Option<Duration>,
    /// Time out a job that has not started after this long
    #[arg(long, value_name = "D", value_parser = parse_duration, help_heading = QUEUE)]
    expire: Option<Duration>,
    /// Wait for that run to succeed
    #[arg(long, value_name = "RUN", help_heading = QUEUE)]
    after: Option<String>,
    /// Start no batch in this window, such as 'Mon-Fri 04:00-07:00 Europe/Berlin'; repeat for more
    #[arg(long, value_name = "W", value_parser = checked::<Window>, help_heading = QUEUE)]
    not_during: Vec<String>,
    /// Start batches only in this window; repeat for more
    #[arg(long, value_name = "W", value_parser = checked::<Window>, help_heading = QUEUE)]
    only_during: Vec<String>,
}

impl Spec {
    /// Everything but standard input, which may need an upload.
    pub fn workflow(&self) -> Result<Workflow, Failure> {
        let mut step = self.action()?;
        step.id = STEP_ID.to_owned();
        step.env = self.env.iter().map(variable).collect::<Result<_, _>>()?;
        step.secrets = self.secret.iter().map(|text| secret(text)).collect::<Result<_, _>>()?;
        step.cwd = given("--cwd", &self.cwd)?;
        step.user = given("--user", &self.user)?;
        step.timeout = self.timeout;
        step.grace = self.grace;
        step.max_output = self.max_output;
        step.retries = self.retries.unwrap_or(0);
        step.retry_lost = self.retry_lost;
        step.retry_delay = self.retry_delay;
        step.retry_max_delay = self.retry_max_delay;
        step.any = self.any;
        step.lost_after = self.lost_after;
        step.locks = self.lock.clone();

        let mut workflow = Workflow::new(target::expand(&self.target)?, step);
        workflow.name = self.name.clone().unwrap_or_default();
        workflow.batch = self.batch.clone().unwrap_or_default();
        workflow.max_failures = self.max_failures.clone().unwrap_or_default();
        workflow.run_lock = given("--run-lock", &self.run_lock)?;
        workflow.after = given("--after", &self.after)?;
        workflow.priority = self.priority.unwrap_or(0);
        workflow.expire = self.expire;
        workflow.delay = self.delay.unwrap_or_default();
        workflow.wait_online = self.wait_online.unwrap_or_default();
        self.availability.apply(&mut workflow)?;
        workflow.not_during = self.not_during.clone();
        workflow.only_during = self.only_during.clone();
        Ok(workflow)
    }

    fn action(&self) -> Result<Step, Failure> {
        let usage = |problem: &str| {
            let forms = "write `leasehand run TARGET -- PROGRAM ARG...` or `leasehand run TARGET --shell 'TEXT'`";
            Err(Failure::new(Kind::Usage, format_args!("{problem}; {forms}")))
        };
        match (self.stray.first(), &self.shell, self.program.as_slice()) {
            (Some(word), None, []) => usage(&format!("`--` is missing before {word:?}")),
            (Some(word), ..) => {
                usage(&format!("unexpected {word:?}: a target is one word, such as web-1,web-2 or 'web-*'"))
            }
            (None, None, []) => usage("there is nothing to run"),
            (None, Some(_), [_, ..]) => usage("there is both a program and --shell"),
            (None, Some(text), []) => Ok(Step::shell(utf8(text)?)),
            (None, None, program) => Ok(Step::exec(program.iter().map(utf8).collect::<Result<Vec<_>, _>>()?)),
        }
    }

    /// What to say if the program cannot be started, when it looks like a whole command line.
    pub fn shell_hint(&self) -> Option<String> {
        let [only] = self.program.as_slice() else { return None };
        let quoted = words::quoted(only.to_str().filter(|text| text.contains(char::is_whitespace))?);
        Some(format!("what follows `--` runs with no shell; for a command line, write --shell {quoted}"))
    }
}

/// Refuses bad text before any call is made, and passes good text on as it was written.
pub fn checked<T: std::str::FromStr<Err = SyntaxError>>(text: &str) -> Result<String, SyntaxError> {
    text.parse::<T>().map(|_| text.to_owned())
}

/// A workflow reads empty text as "not given", so `--user "$UNSET"` would quietly run as root.
pub fn given(option: &str, text: &Option<String>) -> Result<String, Failure> {
    match text {
        Some(text) if text.trim().is_empty() => {
            Err(Failure::invalid(format!("{option} is empty; give a value or leave it out")))
        }
        text => Ok(text.clone().unwrap_or_default()),
    }
}

fn utf8(text: &OsString) -> Result<&str, Failure> {
    let refuse = || Failure::invalid(format!("the argument {text:?} is not UTF-8; pass such bytes with --stdin FILE"));
    text.to_str().ok_or_else(refuse)
}

fn variable(text: &OsString) -> Result<(String, String), Failure> {
    match utf8(text)?.split_once('=') {
        Some((name, value)) if !name.is_empty() => Ok((name.to_owned(), value.to_owned())),
        _ => Err(Failure::invalid(format!("--env {text:?} is not NAME=VALUE, as in --env MODE=fast"))),
    }
}

fn secret(text: &str) -> Result<(String, String), Failure> {
    let pair = text.split_once('=').map(|(variable, name)| (variable.trim().to_owned(), name.trim().to_owned()));
    pair.ok_or_else(|| Failure::invalid("--secret takes VAR=NAME, as in --secret PGPASSWORD=db-password"))
}
