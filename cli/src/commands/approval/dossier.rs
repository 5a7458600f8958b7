//! All that an approver is shown of a run.
//!
//! Whoever started the run chose most of these texts, and may want it approved for what it is not. So nothing is cut
//! short, our headings alone stand in the first column, and every line goes through [`Console::say_exactly`].

use std::collections::BTreeSet;
use std::io;

use leasehand_client::{Action, Client, PlannedStep, Review, Run, RunId, Step};
use serde_json::{Value, json};

use super::changes;
use super::work::{Depth, Work};
use crate::console::{Console, Tone, scrub};
use crate::exit::{Failure, Kind};
use crate::{definition, json, words};

/// A plan has only so many words of a command.
const PLANNED_WORDS: usize = 39;
/// A browser is given no more to show.
const MAX_PAGE_LINES: usize = 50_000;
const MAX_PAGE_BYTES: usize = 8 << 20;

pub struct Dossier<'a> {
    review: &'a Review,
    work: Work,
    changes: Option<Changes>,
}

/// What differs from the last approved run of the same runbook.
struct Changes {
    since: RunId,
    parts: [(&'static str, Vec<String>); 4],
}

impl<'a> Dossier<'a> {
    pub async fn read(client: &Client, review: &'a Review, depth: Depth<'_>) -> Result<Dossier<'a>, Failure> {
        let run = review.run.id;
        let work = Work::read(client, run, &review.workflow, depth).await?;
        if let Some(path) = depth.files.iter().find(|path| !work.syncs(path)) {
            let problem = format!("run {run} syncs no file {}; give its path as the listing has it", path.display());
            return Err(Failure::new(Kind::NotFound, problem));
        }
        let mut changes = None;
        if let Some(earlier) = &review.previous {
            let then = Work::read(client, run, &earlier.workflow, depth).await?;
            changes = Some(Changes { since: earlier.id, parts: changes::between((earlier, &then), (review, &work)) });
        }
        Ok(Dossier { review, work, changes })
    }

    /// `run` is the run as it stands now.
    pub fn json(&self, run: &Run) -> Value {
        let Review { approvals, hosts, workflow, plan, .. } = self.review;
        let changes = self.changes.as_ref().map(|Changes { since, parts }| {
            let parts = parts.iter().map(|(part, lines)| (*part, json!(lines)));
            Value::from_iter(parts.chain([("since", json!(since))]))
        });
        let mut document = json::run(run);
        document["review"] = json!({
            "approvals": approvals.iter().map(json::approval).collect::<Value>(), "hosts": hosts,
            "workflow": definition::workflow_json(workflow.clone()), "plan": json::plan(plan),
            "files": self.work.files_json(), "texts": self.work.texts_json(), "changes": changes,
        });
        document
    }

    /// The same texts as [`print`](Self::print) shows, for the dashboard. What is too large for it is refused, and not cut.
    pub fn for_page(&self) -> Result<Value, Failure> {
        let (sections, id) = (self.sections(), self.review.run.id);
        let changed = self.changes.iter().flat_map(|changes| &changes.parts);
        let lines = sections.iter().chain(changed).flat_map(|(_, lines)| lines);
        if lines.clone().count() > MAX_PAGE_LINES || lines.map(String::len).sum::<usize>() > MAX_PAGE_BYTES {
            let problem = format!("run {id} has more to read than a page can show; use `leasehand approve {id}`");
            return Err(Failure::new(Kind::Full, problem));
        }
        let titled = |parts: &[(&str, Vec<String>)]| -> Value {
            let exact = |lines: &[String]| Vec::from_iter(lines.iter().map(|line| scrub::exact_line(line)));
            parts.iter().map(|(title, lines)| json!({"title": title, "lines": exact(lines)})).collect()
        };
        let head =
            self.head().into_iter().map(|(label, text)| json!([label.trim_end_matches(':'), scrub::exact_line(&text)]));
        let mut run = json::run(&self.review.run);
        run["approvals"] = self.review.approvals.iter().map(json::approval).collect();
        Ok(json!({
            "run": run, "head": Value::from_iter(head), "sections": titled(&sections), "withheld": self.work.withheld(),
            "changes": self.changes.as_ref().map(|Changes { since, parts }| json!({"since": since, "parts": titled(parts)})),
        }))
    }

    pub async fn print(&self, console: &Console) -> io::Result<()> {
        for (label, text) in self.head().into_iter().filter(|(_, text)| !text.is_empty()) {
            console.say_exactly(Tone::Plain, format_args!("{label:11} {text}"));
        }
        for (heading, lines) in self.sections() {
            section(console, heading, &lines, |_| Tone::Plain).await?;
        }
        match &self.changes {
            Some(changes) => changes.print(console).await?,
            None if self.review.run.runbook.is_some() => {
                console.say("");
                console.say("there is no earlier approved run of this runbook to compare it with");
            }
            None => {}
        }
        if let count @ 1.. = self.work.withheld() {
            let count = words::count(count, "script or file");
            console.note(Tone::Warning, format_args!("warning: too large to be shown: {count}; raise --max-size"));
        }
        console.say("");
        Ok(())
    }

    fn sections(&self) -> [(&'static str, Vec<String>); 4] {
        [
            ("inputs", changes::input_lines(&self.review.workflow)),
            ("definition", self.work.definition.clone()),
            ("files", self.work.file_lines()),
            ("as planned", self.planned()),
        ]
    }

    fn head(&self) -> Vec<(&'static str, String)> {
        let Review { run, approvals, hosts, all_hosts, workflow, .. } = self.review;
        let on_hosts = workflow.all_steps().filter(|step| !matches!(step.action, Action::Wait(_) | Action::Approve(_)));
        let accounts = on_hosts.map(|step| json::given(&step.user).unwrap_or("the agent's own, usually root"));
        let has_playbook = workflow.all_steps().any(|step| matches!(step.action, Action::Playbook(_)));
        let accounts = accounts.chain(has_playbook.then_some("through its playbook, any that its owner may use"));
        let others = Vec::from_iter(all_hosts.iter().filter(|host| hosts.binary_search(host).is_err()));
        let mut head = vec![
            ("run:", format!("{} ({})", run.id, run.state)),
            ("name:", run.name.clone()),
            ("submitted:", format!("{} {}", words::relative(run.submitted_at), words::submitter(run))),
            ("runbook:", words::runbook_of(run).unwrap_or_default()),
            ("owner:", run.owner.clone().unwrap_or_default()),
        ];
        head.extend(words::origins(run).map(|(relation, other)| ("origin:", format!("{relation} run {other}"))));
        head.extend(approvals.iter().map(|approval| ("needs:", words::approval(approval))));
        head.extend([
            ("accounts:", Vec::from_iter(BTreeSet::from_iter(accounts)).join("; ")),
            ("hosts:", if hosts.is_empty() { "none is known yet".to_owned() } else { words::list(hosts) }),
            ("also on:", words::list(&others)),
        ]);
        head
    }

    /// What the controller has worked out from the definition: where each part runs, and commands with their inputs.
    fn planned(&self) -> Vec<String> {
        let Review { workflow, plan, .. } = self.review;
        let mut lines = Vec::new();
        for stage in plan.stages.iter().filter(|stage| !stage.hosts.is_empty()) {
            let among = if stage.any || !stage.chosen_by.is_empty() { "some of " } else { "" };
            lines.push(format!("stage {} runs on {among}{}", stage.id, words::list(&stage.hosts)));
        }
        for (planned, step) in plan.steps.iter().zip(workflow.all_steps()) {
            if !planned.hosts.is_empty() {
                lines.push(format!("step {} runs on {}", planned.id, words::list(&planned.hosts)));
            }
            if planned.command != step.action.summary() && is_whole(planned, step) {
                lines.push(format!("step {}: {}", planned.id, planned.command));
            }
        }
        lines
    }
}

impl Changes {
    async fn print(&self, console: &Console) -> io::Result<()> {
        let tone = |line: &str| match line.as_bytes().first() {
            Some(b'-') => Tone::Bad,
            Some(b'+') => Tone::Good,
            _ => Tone::Plain,
        };
        let same = Vec::from_iter(self.parts.iter().filter(|(_, lines)| lines.is_empty()).map(|(part, _)| part));
        let same = if same.is_empty() { String::new() } else { format!(": the same {}", words::list(&same)) };
        console.say("");
        console
            .say_exactly(Tone::Strong, format_args!("compared with run {}, the last approved one{same}", self.since));
        for (part, lines) in &self.parts {
            section(console, &format!("changed {part}"), lines, tone).await?;
        }
        Ok(())
    }
}

/// The start of a command must not pass for all of it. The definition has the whole in any case.
fn is_whole(planned: &PlannedStep, step: &Step) -> bool {
    let words = match &step.action {
        Action::Exec(words) | Action::Reboot(words) => words.len(),
        Action::Script(script) => script.args.len(),
        _ => 1,
    };
    words <= PLANNED_WORDS && !planned.command.contains('…')
}

async fn section(console: &Console, heading: &str, lines: &[String], tone: fn(&str) -> Tone) -> io::Result<()> {
    if !lines.is_empty() {
        console.say("");
        console.say_exactly(Tone::Strong, format_args!("{heading}:"));
    }
    for line in lines {
        console.say_exactly(tone(line), format_args!("  {line}"));
        console.make_room().await?;
    }
    Ok(())
}
