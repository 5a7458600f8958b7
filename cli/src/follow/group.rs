//! Prints each distinct output once, with its hosts. Outputs are compared by digest, so none is kept in memory.

use std::cmp::Reverse;
use std::collections::HashMap;

use aws_lc_rs::digest::{Context, SHA256};
use futures::{StreamExt, TryStreamExt, stream};
use leasehand_client::{Client, Error};
use leasehand_client::{Job, JobState, Stream};

use crate::console::Console;
use crate::console::lines::Lines;
use crate::exit::Failure;
use crate::play::Renderer;
use crate::{output, words};

/// Hosts named in a heading on a terminal. Elsewhere all are.
const SHOWN_HOSTS: usize = 40;

pub async fn print(console: &Console, client: &Client, jobs: &[Job]) -> Result<(), Failure> {
    let digests: Vec<_> =
        stream::iter(jobs).map(|job| digest(client, job)).buffered(output::READERS).try_collect().await?;
    let (mut lines, mut plays) = (Lines::new(console), Renderer::default());
    for group in groups(jobs, digests) {
        console.painted(Stream::Stdout, &heading(console, &group));
        let Some(attempt) = group[0].attempts.last() else { continue };
        for stream in Stream::ALL {
            let mut chunks = output::read(client, attempt, *stream);
            while let Some(chunk) = chunks.try_next().await? {
                lines.push("", &plays.render(group[0], chunk));
                console.make_room().await?;
            }
            plays.end(attempt.id).inspect(|rest| lines.push("", rest));
            lines.end(attempt.id);
        }
    }
    Ok(())
}

async fn digest(client: &Client, job: &Job) -> Result<Vec<u8>, Error> {
    let mut digest = Context::new(&SHA256);
    let Some(attempt) = job.attempts.last() else { return Ok(Vec::new()) };
    for stream in Stream::ALL {
        let (mut chunks, mut end) = (output::read(client, attempt, *stream), 0);
        while let Some(chunk) = chunks.try_next().await? {
            digest.update(&chunk.data);
            end = chunk.end();
        }
        digest.update(&end.to_be_bytes());
    }
    Ok(digest.finish().as_ref().to_vec())
}

/// Jobs of one step that printed the same and ended alike, the commonest first.
fn groups(jobs: &[Job], digests: Vec<Vec<u8>>) -> Vec<Vec<&Job>> {
    let mut groups = HashMap::<_, Vec<_>>::new();
    for (job, digest) in jobs.iter().zip(digests) {
        // A `wait` that has ended well has neither a host nor output.
        if words::is_hostless(job) && job.state == JobState::Succeeded {
            continue;
        }
        groups.entry((job.key.step, job.state, job.exit_code(), digest)).or_default().push(job);
    }
    let mut groups: Vec<_> = groups.into_values().collect();
    groups.sort_by_key(|group| (group[0].key.step, Reverse(group.len()), group[0].key));
    groups
}

fn heading(console: &Console, group: &[&Job]) -> String {
    let labels: Vec<_> = group.iter().map(|job| words::label(job)).collect();
    let limit = if console.is_terminal(Stream::Stdout) { SHOWN_HOSTS } else { usize::MAX };
    let (hosts, first) = (words::some_of(&labels, limit, labels.len()), group[0]);
    let code = first.exit_code().filter(|code| *code != 0).map(|code| format!(", exit code {code}"));
    let (code, ignored) = (code.unwrap_or_default(), if first.ignored { ", ignored" } else { "" });
    let count = words::count(group.len(), if words::is_hostless(first) { "job" } else { "host" });
    console.paint(
        Stream::Stdout,
        words::tone(first),
        format_args!("== {hosts} ({count} {}{code}{ignored}) ==", first.state),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rarest_output_comes_last_and_a_failure_is_not_hidden_among_successes() {
        let job = |(lane, name): (usize, &str)| {
            let mut job = Job::default();
            (job.key.lane, job.host) = (lane as u32, Some(name.parse().unwrap()));
            job.state = if name == "d" { JobState::Failed } else { JobState::Succeeded };
            job
        };
        let jobs: Vec<_> = ["a", "b", "c", "d"].into_iter().enumerate().map(job).collect();
        let groups = groups(&jobs, vec![vec![1], vec![2], vec![2], vec![2]]);
        let headings: Vec<_> = groups.iter().map(|group| heading(&Console::default(), group)).collect();
        assert_eq!(
            headings,
            ["== b, c (2 hosts succeeded) ==", "== a (1 host succeeded) ==", "== d (1 host failed) =="]
        );
    }
}
