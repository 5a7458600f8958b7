//! The table of a run's jobs, in which those that differ only in their host and time share a row.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use leasehand_client::{Job, Phase};
use leasehand_model::syntax::format_age;

use crate::console::{Cell, Table};
use crate::words;

/// On a terminal, a row names so many hosts, and shows so many characters of each output. Elsewhere it has all.
const SHOWN_HOSTS: usize = 4;
const SHOWN_OUTPUT_CHARS: usize = 40;

pub fn table(jobs: &[Job], folds: bool, on_terminal: bool) -> Table {
    let has_stages = jobs.iter().any(|job| !job.stage.is_empty());
    let has_outputs = jobs.iter().any(|job| outputs(job).is_some());
    let is_wanted = |heading: &str| (heading != "STAGE" || has_stages) && (heading != "OUTPUTS" || has_outputs);
    let headings = ["HOST", "STAGE", "STEP", "STATE", "EXIT", "ATTEMPTS", "TIME", "OUTPUTS", "DETAIL"];
    let mut table = Table::new(&Vec::from_iter(headings.into_iter().filter(|heading| is_wanted(heading))));
    let rows = if folds { fold(jobs) } else { jobs.iter().map(|job| vec![job]).collect() };
    for row in rows {
        let job = row[0];
        let cells = [
            Cell::plain(hosts(&row, on_terminal)),
            Cell::plain(&job.stage),
            Cell::plain(words::step_of(job)),
            Cell::toned(words::tone(job), job.state),
            Cell::optional(job.exit_code()),
            Cell::optional(row.iter().map(|job| attempts(job)).max()),
            Cell::optional(row.iter().filter_map(|job| time_spent(job)).max().map(format_age)),
            Cell::optional(outputs(job).map(|outputs| listed(outputs, on_terminal))),
            Cell::plain(detail(job)),
        ];
        table.row(headings.into_iter().zip(cells).filter(|(heading, _)| is_wanted(heading)).map(|(_, cell)| cell));
    }
    table
}

/// The jobs of each row, step by step.
fn fold(jobs: &[Job]) -> Vec<Vec<&Job>> {
    let (mut rows, mut places, mut repeats) = (Vec::<Vec<&Job>>::new(), HashMap::new(), HashMap::new());
    for job in jobs {
        let step = (job.key.step, job.key.item);
        // A step that runs again for each batch has the same host each time. Folding those would hide how often it ran.
        let repeat = repeats.entry((step, words::host_of(job))).and_modify(|count| *count += 1).or_insert(0_u32);
        // How many tries an `until` took is chance.
        let attempts = (!job.quiet).then(|| attempts(job));
        let key = (step, *repeat, job.state, job.exit_code(), attempts, outputs(job), detail(job));
        let place = *places.entry(key).or_insert(rows.len());
        match rows.get_mut(place) {
            Some(row) => row.push(job),
            None => rows.push(vec![job]),
        }
    }
    rows.sort_by_key(|row| (row[0].key.step, row[0].key.item));
    rows
}

fn hosts(row: &[&Job], on_terminal: bool) -> String {
    let names = Vec::from_iter(row.iter().filter(|job| !words::is_hostless(job)).map(|job| words::host_of(job)));
    match names.split_at_checked(SHOWN_HOSTS) {
        Some((first, rest @ [_, ..])) if on_terminal => format!("{} and {} more", first.join(","), rest.len()),
        _ => names.join(","),
    }
}

fn attempts(job: &Job) -> u32 {
    job.attempts.last().map_or(0, |attempt| attempt.id.number)
}

fn time_spent(job: &Job) -> Option<Duration> {
    let attempt = job.attempts.last()?;
    let by_controller = || attempt.finished_at.unwrap_or_else(words::now).since(attempt.started_at);
    Some(attempt.result.as_ref().map_or_else(by_controller, |result| result.runtime))
}

fn outputs(job: &Job) -> Option<&BTreeMap<String, String>> {
    Some(&job.attempts.last()?.result.as_ref()?.outputs).filter(|outputs| !outputs.is_empty())
}

fn listed(outputs: &BTreeMap<String, String>, on_terminal: bool) -> String {
    let pair = |(key, value): (&String, &String)| match value.char_indices().nth(SHOWN_OUTPUT_CHARS) {
        Some((end, _)) if on_terminal => format!("{key}={}...", &value[..end]),
        _ => format!("{key}={value}"),
    };
    Vec::from_iter(outputs.iter().map(pair)).join(",")
}

fn detail(job: &Job) -> String {
    let phase = matches!(job.phase, Phase::Rescue | Phase::Rollback).then(|| job.phase.as_str());
    let marks = phase.into_iter().chain(job.ignored.then_some("ignored")).map(|mark| format!("({mark})"));
    let detail = Some(words::detail(job)).filter(|detail| !detail.is_empty());
    Vec::from_iter(detail.into_iter().chain(marks)).join(" ")
}

#[cfg(test)]
mod tests {
    use leasehand_client::JobState::{self, Failed, Succeeded};

    use super::*;

    #[test]
    fn hosts_that_went_alike_share_a_row_and_a_repeat_on_one_host_does_not() {
        let job = |(step, host, state): (u32, &str, JobState)| {
            let mut job = Job::default();
            job.host = Some(host.parse().unwrap());
            (job.key.step, job.state) = (step, state);
            job
        };
        let jobs =
            [(0, "a", Succeeded), (1, "lb", Succeeded), (0, "b", Failed), (0, "c", Succeeded), (1, "lb", Succeeded)];
        let rows = Vec::from_iter(fold(&jobs.map(job)).iter().map(|row| hosts(row, false)));
        assert_eq!(rows, ["a,c", "b", "lb", "lb"]);
    }
}
