//! Carries out each call of the Python package. Its arguments are read and checked by the command of the same name.

use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures::{StreamExt, stream};
use leasehand_client::files::{load_workflow, read_workflow_as};
use leasehand_client::{Client, Emission, Job, JobState, RunId};
use serde_json::Value;

use super::follow::{self, Wanted};
use super::{Answer, Bridge, Request};
use crate::commands::run::submit::SubmitOptions;
use crate::commands::run::work::Work;
use crate::commands::transfer::{fetch, sync};
use crate::commands::{apply, hosts, run, runs, start};
use crate::exit::Failure;
use crate::json;

/// Names one run.
#[derive(clap::Args)]
struct OneRun {
    run: String,
    #[arg(long)]
    after_batch: bool,
}

impl OneRun {
    async fn id(&self, client: &Client) -> Result<RunId, Failure> {
        match self.run.parse() {
            Ok(id) => Ok(id),
            Err(_) => Ok(client.run(&self.run).await?.id),
        }
    }
}

impl Bridge<'_> {
    /// Returns the value of the answer's last line.
    pub(super) async fn answer(&self, request: Request, answer: &mut Answer) -> Result<Value, Failure> {
        let Request { call: name, words, cwd, body, updates } = request;
        let body = body.map(|body| BASE64_STANDARD.decode(body)).transpose().map_err(Failure::invalid)?;
        // A bad period must be refused before a run is made.
        updates.period()?;
        let client = self.client().await?;
        // Calls share one thread, and each reads its lists of hosts before it next waits.
        if let Some(cwd) = cwd {
            std::env::set_current_dir(&cwd)
                .map_err(|error| Failure::invalid(format!("cannot enter {}: {error}", cwd.display())))?;
        }
        let mut call = Call { client, updates, answer };
        match name.as_str() {
            "connect" => call.warn(client.key_exposure()).await.map(|()| Value::Null),
            "run" => call.run(parse(&words)?, body).await,
            "apply" => call.apply(parse(&words)?, body).await,
            "start" => {
                let args: start::Args = parse(&words)?;
                call.carry_out(&args.submission, Work::Runbook(args.invocation()?)).await
            }
            "sync" => {
                let args: sync::Args = parse(&words)?;
                let (workflow, warnings) = args.work(client).await?;
                call.warn(warnings).await?;
                call.carry_out(&args.submission, workflow.into()).await
            }
            "fetch" => call.fetch(parse(&words)?).await,
            "follow" => call.follow(parse::<OneRun>(&words)?.id(client).await?).await,
            "show" => {
                let (run, jobs) = client.run_with_jobs(parse::<OneRun>(&words)?.run).await?;
                call.add_jobs(&jobs).await.map(|()| json::run(&run))
            }
            "cancel" => {
                let OneRun { run, after_batch } = parse(&words)?;
                let cancelled = match after_batch {
                    true => client.cancel_after_batch(run).await?,
                    false => client.cancel(run).await?,
                };
                Ok((cancelled.count > 0).into())
            }
            "hosts" => {
                let hosts = parse::<hosts::Args>(&words)?.hosts(async { Ok(client.clone()) }).await?;
                call.add_items(hosts.iter().map(json::host)).await
            }
            "runs" => call.runs(parse(&words)?).await,
            "emit" => call.emit(parse(&words)?, body).await,
            "events" => call.events(parse(&words)?).await,
            _ => Err(Failure::internal(format!("there is no call {name:?}; install the package again"))),
        }
    }
}

struct Call<'a> {
    client: &'a Client,
    updates: Wanted,
    answer: &'a mut Answer,
}

impl Call<'_> {
    async fn run(&mut self, args: run::Args, stdin: Option<Vec<u8>>) -> Result<Value, Failure> {
        let mut workflow = args.work(self.client).await?;
        if let Some(bytes) = stdin {
            workflow.steps[0].stdin = Some(self.client.content(bytes).await?);
        }
        self.carry_out(&args.submission, workflow.into()).await
    }

    async fn apply(&mut self, args: apply::Args, text: Option<Vec<u8>>) -> Result<Value, Failure> {
        let (path, overrides) = (args.file.clone(), args.overrides()?);
        let draft = tokio::task::spawn_blocking(move || match text {
            Some(text) => read_workflow_as(text.as_slice(), &path, &overrides),
            None => load_workflow(&path, &overrides),
        });
        let draft = draft.await.map_err(Failure::internal)??;
        self.warn(draft.preview().warnings()).await?;
        self.carry_out(&args.submission, args.work(self.client, draft).await?.into()).await
    }

    async fn fetch(&mut self, args: fetch::Args) -> Result<Value, Failure> {
        let (workflow, dest) = (args.work()?, args.make_dest()?);
        let id = self.submit(&args.submission, workflow.into()).await?;
        // A fetch's standard output is its packed files, which no callback could use.
        self.updates.output = false;
        let fetching = async {
            let (run, jobs) = follow::to_end(self.client, id, &self.updates, self.answer).await?;
            self.unpack(&jobs, &dest).await.map(|()| json::run(&run))
        };
        fetching.await.map_err(|failure| failure.while_following(id))
    }

    /// One host's bad stream costs no other host its files, so the first failure is kept until the end.
    async fn unpack(&mut self, jobs: &[Job], dest: &Path) -> Result<(), Failure> {
        let (client, mut failure) = (self.client, None);
        let unpack = async |job: &Job| {
            let mut view = json::job(job);
            if let Some(attempt) = job.attempts.last().filter(|_| job.state == JobState::Succeeded) {
                let fetched = client.unpack(attempt, dest).await?;
                view["fetched"] = fetched.dir.to_string_lossy().into();
                view["warning"] = fetched.warning.into();
            }
            if let Some(attempt) = job.attempts.last().filter(|attempt| attempt.result.is_some()) {
                view["stderr"] = fetch::remarks(client, attempt).await.into();
            }
            Ok::<_, Failure>(view)
        };
        let mut views = stream::iter(jobs).map(unpack).buffered(fetch::HOSTS_AT_ONCE);
        while let Some(view) = views.next().await {
            match view {
                Ok(view) => {
                    self.warn(view["warning"].as_str().map(str::to_owned)).await?;
                    self.answer.add("job", view).await?;
                }
                Err(first) => _ = failure.get_or_insert(first),
            }
        }
        failure.map_or(Ok(()), Err)
    }

    async fn runs(&mut self, args: runs::Args) -> Result<Value, Failure> {
        let found = self.client.find_runs(args.filter.resolve(self.client).await?, args.limit).await?;
        self.warn(found.cut_short_at.map(|time| format!("the search was cut short at the runs of {time}"))).await?;
        self.add_items(found.runs.iter().map(json::run)).await
    }

    async fn emit(&mut self, args: leasehand_args::EventArgs, data: Option<Vec<u8>>) -> Result<Value, Failure> {
        let data = String::from_utf8(data.unwrap_or_default()).map_err(Failure::invalid)?;
        let emission = Emission::new(args.tag).data(data).key(args.key.unwrap_or_default());
        Ok(self.client.emit(leasehand_args::cause().into_iter().fold(emission, Emission::cause)).await?.seq.into())
    }

    async fn events(&mut self, args: crate::commands::events::Args) -> Result<Value, Failure> {
        let (mut events, mut told) = (args.reader(self.client), 0);
        loop {
            let next = events.next().await.transpose()?;
            let expired = events.expired() - std::mem::replace(&mut told, events.expired());
            self.warn((expired > 0).then(|| format!("{expired} events are past retention, and gone"))).await?;
            let Some(event) = next else { return Ok(Value::Null) };
            self.answer.add("event", follow::event(&event)).await?;
            self.answer.flush().await?;
        }
    }

    async fn carry_out(&mut self, options: &SubmitOptions, work: Work) -> Result<Value, Failure> {
        let id = self.submit(options, work).await?;
        let result = match options.detach {
            true => self.client.run(id).await.map(|run| json::run(&run)).map_err(Failure::from),
            false => self.follow(id).await,
        };
        result.map_err(|failure| failure.while_following(id))
    }

    async fn submit(&mut self, options: &SubmitOptions, work: Work) -> Result<RunId, Failure> {
        let id = options.submit_unasked(self.client, work).await?.run;
        self.answer.add("submitted", id).await?;
        self.answer.flush().await.map(|()| id)
    }

    async fn follow(&mut self, id: RunId) -> Result<Value, Failure> {
        let (run, jobs) = follow::to_end(self.client, id, &self.updates, self.answer).await?;
        self.add_jobs(&jobs).await.map(|()| json::run(&run))
    }

    async fn add_jobs(&mut self, jobs: &[Job]) -> Result<(), Failure> {
        json::with_output(self.client, jobs, async |view| self.answer.add("job", view).await).await
    }

    async fn add_items(&mut self, items: impl Iterator<Item = Value>) -> Result<Value, Failure> {
        for item in items {
            self.answer.add("item", item).await?;
        }
        Ok(Value::Null)
    }

    async fn warn(&mut self, warnings: impl IntoIterator<Item = String>) -> Result<(), Failure> {
        for warning in warnings {
            self.answer.add("warning", warning).await?;
        }
        Ok(())
    }
}

/// An error keeps only its first paragraph, since the rest is about the command line.
fn parse<A: clap::Args>(words: &[String]) -> Result<A, Failure> {
    let command = A::augment_args(clap::Command::new("leasehand").no_binary_name(true).disable_help_flag(true));
    command.try_get_matches_from(words).and_then(|mut matches| A::from_arg_matches_mut(&mut matches)).map_err(|error| {
        let text = error.to_string();
        Failure::invalid(text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default().trim_end())
    })
}
