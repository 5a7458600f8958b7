//! `leasehand fetch`: takes a file or tree from hosts, and unpacks each host's into a directory of its own.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use clap::ValueHint;
use futures::{StreamExt, TryStreamExt, stream};
use leasehand_client::{
    Action, Attempt, Client, Event, EventKind, Fetch, Job, JobKey, JobState, RunId, Stream, Update, Workflow,
};
use leasehand_model::syntax::format_size;
use leasehand_tree::{Links, create_directories, shown};
use serde_json::{Value, json};

use super::{Jobs, bar, place};
use crate::commands::run::start::Start;
use crate::commands::run::submit::SubmitOptions;
use crate::console::Tone;
use crate::context::Context;
use crate::exit::{Code, Failure, Kind};
use crate::follow::View;
use crate::follow::summary::{self, Summary};
use crate::{json, output, words};

pub const HOSTS_AT_ONCE: usize = 4;
/// How much of a job's standard error is shown.
const MAX_REMARK_BYTES: usize = 8 << 10;

const EXAMPLES: &str = "\
Examples:
  leasehand fetch all:/etc/os-release out
  leasehand fetch role=web:/var/log/nginx logs --exclude '*.gz'

A directory's contents go to DEST_DIR/HOST. Links are copied as links, holes and times are kept, and set-id bits
are dropped.";

/// Take a file or a tree from hosts, into DEST_DIR/HOST/
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
#[command(mut_args(|arg| if ["detach", "group", "poll"].contains(&arg.get_id().as_str()) { arg.hide(true) } else { arg }))]
pub struct Args {
    /// The hosts, as for `run`, and the path on them
    #[arg(value_name = "TARGET:SRC")]
    place: String,
    /// The local directory; it is made if it is missing
    #[arg(value_hint = ValueHint::DirPath)]
    dest_dir: PathBuf,
    #[command(flatten)]
    jobs: Jobs,
    #[command(flatten)]
    pub submission: SubmitOptions,
    #[command(flatten)]
    pub view: View,
}

struct Fetching<'a> {
    cx: &'a Context,
    client: &'a Client,
    dest: &'a Path,
    /// The same directory, by a path in which `unpack` meets no link that the user has chosen to trust.
    real_dest: PathBuf,
    json_lines: bool,
    summary: RefCell<Summary>,
    /// What became of each ended job's output, as the fields to add to its JSON.
    results: RefCell<BTreeMap<JobKey, Value>>,
    failed: Cell<bool>,
    hosts: Cell<u32>,
    /// Bytes received, and bytes that ended jobs have ready.
    bytes: Cell<(u64, u64)>,
}

impl Args {
    /// What it submits.
    pub fn work(&self) -> Result<Workflow, Failure> {
        let (target, src) = place(&self.place, "fetch TARGET:SRC DEST_DIR")?;
        let mut fetch = Fetch::default();
        fetch.src = src.to_owned();
        fetch.excludes = self.jobs.exclude.clone();
        fetch.follow_unsafe_links = self.jobs.follow_unsafe_links;
        fetch.sparse = true;
        self.jobs.workflow("fetch", target, Action::Fetch(fetch))
    }

    /// Makes the local directory, and gives the path to unpack into.
    pub fn make_dest(&self) -> Result<PathBuf, Failure> {
        let dest = &self.dest_dir;
        create_directories(dest, Links::on_client(self.jobs.follow_unsafe_links)).map_err(Failure::invalid)?;
        if !self.jobs.follow_unsafe_links {
            return Ok(dest.clone());
        }
        dest.canonicalize().map_err(|error| Failure::invalid(format!("cannot open {}: {error}", shown(dest))))
    }
}

pub async fn run(cx: &Context, args: Args) -> Result<Code, Failure> {
    if args.submission.detach || args.view.group || args.view.poll.is_some() {
        let problem = "fetch writes the files itself, so --detach, --group and --poll do not go with it";
        return Err(Failure::new(Kind::Usage, problem));
    }
    let workflow = args.work()?;
    let mut start = Start::new(cx)?;
    let client = start.prepare(cx.connect()).await?;
    if args.submission.plan {
        return start.prepare(args.submission.show_plan(cx, &client, workflow)).await;
    }
    let (dest, real_dest) = (&args.dest_dir, args.make_dest()?);
    let run = args.submission.submit(cx, &client, &mut start, workflow).await?.run;
    cx.console.note(Tone::Dim, format_args!("run {run}"));
    let fetching = Fetching {
        cx,
        client: &client,
        dest,
        real_dest,
        json_lines: args.view.json_lines,
        summary: RefCell::default(),
        results: RefCell::default(),
        failed: Cell::default(),
        hosts: Cell::default(),
        bytes: Cell::default(),
    };
    match crate::signals::until_terminated(cx, run, start.prepare(fetching.follow_or_detach(run))).await {
        Err(failure) if failure.kind() == Kind::Interrupted => {
            client.cancel(&run.to_string()).await.map_err(|error| Failure::from(error).while_following(run))?;
            cx.console.note(Tone::Warning, format_args!("cancelled run {run}"));
            Ok(Code::Failed)
        }
        other => other.map_err(|failure| failure.while_following(run)),
    }
}

impl Fetching<'_> {
    async fn follow_or_detach(&self, run: RunId) -> Result<Code, Failure> {
        let console = &self.cx.console;
        console.flush().await?;
        let updates = stream::unfold(self.client.follow_events(run), async |mut rest| Some((rest.next().await?, rest)));
        let taking = updates.map_err(Failure::from).try_for_each_concurrent(HOSTS_AT_ONCE, async |update| {
            if let Update::Event(event) = update {
                self.take(&event).await;
            }
            Ok(console.flush().await?)
        });
        let text = || {
            let ((done, total), ended) = (self.bytes.get(), self.results.borrow().len());
            format!("[{ended}/{}] fetching {}", self.hosts.get(), bar::line(done, total))
        };
        bar::showing(console, text, taking).await?;

        let (run, jobs) = self.client.run_with_jobs(&run.to_string()).await?;
        if self.cx.json && !self.json_lines {
            let mut document = json::run(&run);
            document["jobs"] = jobs.iter().map(|job| self.job_json(job)).collect();
            json::print(console, &document);
        }
        self.summary.borrow().print(console, &run);
        if self.failed.get() {
            console.note(Tone::Bad, "the files of some hosts could not be unpacked");
        }
        Ok(if self.failed.get() && Code::of(&run) == Code::Success { Code::Failed } else { Code::of(&run) })
    }

    async fn take(&self, event: &Event) {
        let console = &self.cx.console;
        if self.json_lines {
            json::print(console, &json::event(event));
        }
        crate::follow::approvals::note_event(console, event);
        event.run.iter().for_each(|run| self.hosts.set(run.hosts));
        if let Some(run) = event.run.as_ref().filter(|_| event.kind == EventKind::RunSubmitted) {
            summary::note_left_out(console, run);
        }
        let Some(job) = event.job.as_ref().filter(|_| event.kind == EventKind::JobFinished) else { return };
        self.summary.borrow_mut().add(job);
        let mut result = json!({"stderr": "", "fetched": null, "error": null});
        if let Some(attempt) = job.attempts.last().filter(|attempt| attempt.result.is_some()) {
            let remarks = remarks(self.client, attempt).await;
            remarks.lines().for_each(|line| console.note(Tone::Plain, format_args!("{}: {line}", attempt.host)));
            result["stderr"] = remarks.into();
            if job.state == JobState::Succeeded {
                self.unpack(attempt, &mut result).await;
            }
        }
        self.results.borrow_mut().insert(job.key, result);
    }

    async fn unpack(&self, attempt: &Attempt, result: &mut Value) {
        let console = &self.cx.console;
        let size = output::extent(attempt, Stream::Stdout).map_or(0, |extent| extent.size);
        self.bytes.update(|(done, total)| (done, total.saturating_add(size)));
        let tell = |more| self.bytes.update(|(done, total)| (done + more, total));
        match self.client.unpack_with(attempt, &self.real_dest, tell).await {
            Ok(fetched) => {
                let (dir, files) = (shown(&self.dest.join(attempt.host.as_str())), words::count(fetched.files, "file"));
                if !self.cx.json {
                    console.say(format_args!("{}: {files} ({}) in {dir}", attempt.host, format_size(fetched.bytes)));
                }
                if let Some(warning) = &fetched.warning {
                    console.note(Tone::Warning, format_args!("{}: warning: {warning}", attempt.host));
                }
                result["fetched"] = json!({"dir": dir, "files": fetched.files, "bytes": fetched.bytes});
            }
            Err(error) => {
                console.note(Tone::Bad, &error);
                result["error"] = error.to_string().into();
                self.failed.set(true);
            }
        }
        if self.json_lines {
            let tag = format!("job/{}/{}/fetched", attempt.id.run, attempt.host);
            json::print_derived(console, &tag, result.clone());
        }
    }

    fn job_json(&self, job: &Job) -> Value {
        let mut view = json::job(job);
        let results = self.results.borrow();
        for (field, value) in results.get(&job.key).and_then(Value::as_object).into_iter().flatten() {
            view[field] = value.clone();
        }
        view
    }
}

/// The start of what the job wrote to standard error: what it skipped, or why it failed.
pub async fn remarks(client: &Client, attempt: &Attempt) -> String {
    let (mut chunks, mut bytes) = (output::read(client, attempt, Stream::Stderr), Vec::new());
    while let Some(Ok(chunk)) = chunks.next().await {
        bytes.extend_from_slice(&chunk.data);
        if bytes.len() > MAX_REMARK_BYTES {
            bytes.truncate(MAX_REMARK_BYTES);
            bytes.extend(format!("\n`leasehand logs {} --stderr` has the rest\n", attempt.id.run).bytes());
            break;
        }
    }
    String::from_utf8_lossy(&bytes).into_owned()
}
