//! `leasehand logs`: the output of a run's jobs, byte for byte.

use std::collections::{BTreeMap, BTreeSet};

use futures::TryStreamExt;
use leasehand_client::{Attempt, AttemptId, Chunk, Client, EventKind, HostName, Job, JobKey, JobState, RunId, Stream};

use super::show::is_on;
use crate::console::lines::{self, Lines};
use crate::console::{Console, Tone};
use crate::context::Context;
use crate::exit::{Failure, Kind};
use crate::follow::feed::{Feed, Item};
use crate::play::Renderer;
use crate::{json, output, words};

const SHOWN_CHOICES: usize = 10;

const EXAMPLES: &str = "\
Examples:
  leasehand logs last
  leasehand logs 7k2m --host db-1 > dump.sql
  leasehand logs 7k2m --host db-1 --stderr --attempt 1
  leasehand logs last --follow

One job's output has no prefix, and is byte-exact unless it goes to a terminal.";

/// Print the output of a run's jobs
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A run's id, a unique prefix of one, or `last`
    run: String,
    /// Only this host's jobs
    #[arg(long, value_name = "H")]
    host: Option<HostName>,
    /// Only this step's jobs
    #[arg(long, value_name = "S")]
    step: Option<String>,
    /// This attempt, from 1 [default: the latest]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    attempt: Option<u32>,
    /// Print the jobs' standard error instead of their standard output
    #[arg(long)]
    stderr: bool,
    /// Go on until the jobs end, waiting for those that have not started
    #[arg(long, short)]
    follow: bool,
}

pub async fn run(cx: &Context, args: Args) -> Result<(), Failure> {
    let client = cx.connect().await?;
    let (run, jobs) = client.run_with_jobs(&args.run).await?;
    let jobs = args.select(run.id, &jobs)?;
    let mut printer = Printer::new(cx, &args, jobs.len());
    if args.follow && jobs.iter().any(|job| !job.state.is_final()) {
        follow(&client, &args, run.id, &jobs, &mut printer).await?;
    } else {
        stored(&client, &args, &jobs, &mut printer).await?;
    }
    if let Form::Json(pieces) = printer.form {
        pieces.finish();
    }
    Ok(())
}

impl Args {
    fn select<'a>(&self, run: RunId, all: &'a [Job]) -> Result<Vec<&'a Job>, Failure> {
        let none = |what: String, of: fn(&Job) -> &str| {
            let mut choices: Vec<_> = all.iter().map(of).collect();
            choices.sort_unstable();
            choices.dedup();
            let choices = words::some_of(&choices, SHOWN_CHOICES, choices.len());
            Err(Failure::new(Kind::NotFound, format_args!("run {run} has no job {what}; it has {choices}")))
        };
        let mut jobs: Vec<_> = all.iter().collect();
        if let Some(host) = &self.host {
            jobs.retain(|job| is_on(job, host));
            if jobs.is_empty() {
                return none(format!("on host {host}"), words::host_of);
            }
        }
        if let Some(step) = &self.step {
            jobs.retain(|job| job.step == *step);
            if jobs.is_empty() {
                return none(format!("of step {step:?}"), |job| &job.step);
            }
        }
        let may_have = |job: &&Job| self.attempt_of(job).is_some() || self.follow && !job.state.is_final();
        match self.attempt {
            Some(number) if !jobs.iter().any(may_have) => {
                let problem = format!("no such job has an attempt {number}; `leasehand show {run}` counts them");
                Err(Failure::new(Kind::NotFound, problem))
            }
            _ => Ok(jobs),
        }
    }

    fn attempt_of<'a>(&self, job: &'a Job) -> Option<&'a Attempt> {
        job.attempts.iter().rfind(|attempt| self.attempt.is_none_or(|number| attempt.id.number == number))
    }

    fn stream(&self) -> Stream {
        if self.stderr { Stream::Stderr } else { Stream::Stdout }
    }
}

async fn stored(client: &Client, args: &Args, jobs: &[&Job], printer: &mut Printer<'_>) -> Result<(), Failure> {
    let attempts = jobs.iter().filter_map(|job| args.attempt_of(job));
    let mut outputs = output::ReadAhead::new(client, attempts, args.stream());
    for job in jobs {
        let Some(attempt) = args.attempt_of(job) else {
            if let [_] = jobs {
                let verdict = words::verdict(job.state, &words::detail(job));
                printer.console.note(Tone::Warning, format_args!("there is no output, since the job is {verdict}"));
            }
            continue;
        };
        let mut chunks = outputs.next().await;
        while let Some(chunk) = chunks.try_next().await? {
            printer.push(job, chunk);
            printer.console.make_room().await?;
        }
        printer.end(job, attempt.id);
    }
    Ok(())
}

/// Prints each job's latest attempt and any that come after it, or else the one attempt that was asked for.
async fn follow(
    client: &Client,
    args: &Args,
    run: RunId,
    jobs: &[&Job],
    printer: &mut Printer<'_>,
) -> Result<(), Failure> {
    let latest = |job: &Job| job.attempts.last().map_or(1, |attempt| attempt.id.number);
    let numbers = |job| args.attempt.map_or(latest(job)..=u32::MAX, |number| number..=number);
    let mut open: BTreeMap<JobKey, _> = jobs.iter().map(|job| (job.key, (Job::clone(job), numbers(job)))).collect();
    let mut feed = Feed::new(printer.console, client.follow(run));
    // Rescue, rollback and clean-up jobs are not listed before they start. They are taken in only if every job was asked
    // for and lines have prefixes, since they would otherwise be mixed into one job's exact bytes.
    let takes_all = printer.prefixed && args.host.is_none() && args.step.is_none() && args.attempt.is_none();
    let listed = BTreeSet::from_iter(open.keys().copied());
    // A budget may put a pending job in a later batch than the one that it was listed in.
    let unbatched = |job: &Job| JobKey { batch: 0, ..job.key };
    let mut unstarted: BTreeMap<_, _> =
        jobs.iter().filter(|job| job.state == JobState::Pending).map(|job| (unbatched(job), job.key)).collect();
    while takes_all || !open.is_empty() {
        match feed.next(matches!(&printer.form, Form::Lines(lines) if lines.is_holding())).await? {
            Item::Output(chunk) => {
                if let Some((job, numbers)) = open.get(&chunk.attempt.job)
                    && chunk.stream == args.stream()
                    && numbers.contains(&chunk.attempt.number)
                {
                    printer.push(job, chunk);
                }
            }
            Item::Event(event) if event.kind == EventKind::RunFinished => break,
            Item::Event(event) => {
                let Some(job) = event.job else { continue };
                if event.kind == EventKind::JobStarted && !listed.contains(&job.key) && !open.contains_key(&job.key) {
                    let moved = unstarted.remove(&unbatched(&job)).and_then(|former| open.remove(&former));
                    if let Some(entry) = moved.or_else(|| takes_all.then(|| (job.clone(), 1..=u32::MAX))) {
                        open.insert(job.key, entry);
                    }
                }
                let Some((known, numbers)) = open.get_mut(&job.key) else { continue };
                let ended =
                    job.attempts.last().filter(|_| event.kind != EventKind::JobStarted).map(|attempt| attempt.id);
                ended.inspect(|attempt| printer.end(&job, *attempt));
                if event.kind == EventKind::JobFinished || ended.is_some_and(|attempt| attempt.number == *numbers.end())
                {
                    open.remove(&job.key);
                } else {
                    *known = job;
                }
            }
            Item::Progress(_) => {}
            Item::Tick => {
                if let Form::Lines(lines) = &mut printer.form {
                    lines.tick();
                }
            }
        }
    }
    Ok(())
}

struct Printer<'a> {
    console: &'a Console,
    form: Form<'a>,
    prefixed: bool,
    plays: Renderer,
}

enum Form<'a> {
    Exact,
    Lines(Lines<'a>),
    Json(json::Pieces<'a>),
}

impl<'a> Printer<'a> {
    fn new(cx: &'a Context, args: &Args, jobs: usize) -> Printer<'a> {
        let (console, prefixed) = (&cx.console, jobs > 1);
        let form = match (cx.json, args.follow) {
            (true, true) => Form::Json(json::Pieces::lines(console)),
            (true, false) => Form::Json(json::Pieces::array(console)),
            _ if prefixed || console.is_terminal(Stream::Stdout) => Form::Lines(Lines::new(console)),
            _ => Form::Exact,
        };
        Printer { console, form, prefixed, plays: Renderer::default() }
    }

    fn push(&mut self, job: &Job, chunk: Chunk) {
        let label = if self.prefixed { words::label(job) } else { String::new() };
        match &mut self.form {
            Form::Json(pieces) => pieces.push(job, chunk),
            Form::Lines(lines) => lines.push_to(Stream::Stdout, &label, &self.plays.render(job, chunk)),
            Form::Exact => {
                if chunk.dropped > 0 || chunk.cut {
                    self.console.note(Tone::Warning, lines::gap(&label, &chunk));
                }
                self.console.raw(&chunk.data);
            }
        }
    }

    fn end(&mut self, job: &Job, attempt: AttemptId) {
        match &mut self.form {
            Form::Json(pieces) => pieces.end(job, attempt),
            Form::Lines(lines) => {
                self.plays.end(attempt).inspect(|rest| lines.push("", rest));
                lines.end(attempt);
            }
            Form::Exact => {}
        }
    }
}
