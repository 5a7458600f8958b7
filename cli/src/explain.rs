//! Puts the chain of causes behind a waiting job into words.

use leasehand_client::{Claimant, Explanation};

use crate::words;

/// An explanation names so many hosts at most.
const SAMPLE_HOSTS: usize = 5;

/// Who waits for what, then what that waits for, then the commands that would clear it, deepest cause first.
pub fn lines(explanation: &Explanation) -> Vec<String> {
    let Explanation { jobs, hosts, chain, .. } = explanation;
    // A host may have several of the jobs, so how many hosts there are beyond the sample is not known.
    let who = match hosts.len() {
        // What holds up a rollback, the clean-up, or a stage whose hosts are not known yet, has no job to count.
        0 if *jobs == 0 => "the run".to_owned(),
        0 => words::count(jobs, "job"),
        shown if shown == *jobs as usize => words::list(hosts),
        shown if shown < SAMPLE_HOSTS => format!("{} on {}", words::count(jobs, "job"), words::list(hosts)),
        _ => format!("{} on hosts such as {}", words::count(jobs, "job"), words::list(hosts)),
    };
    let mut lead = format!("{who} {}", if *jobs <= 1 { "waits" } else { "wait" });
    let mut lines = Vec::new();
    for wait in chain {
        lines.push(format!("{lead} for {}", wait.text));
        let unquoted = wait.blockers.iter().filter(|blocker| !wait.text.contains(&blocker.last_output));
        lines.extend(unquoted.map(last_output));
        lead = "  which waits".to_owned();
    }
    let mut remedies: Vec<_> =
        chain.iter().rev().map(|wait| &wait.remedy).filter(|remedy| !remedy.is_empty()).collect();
    remedies.dedup();
    let leads = std::iter::once("to clear it").chain(std::iter::repeat("or"));
    lines.extend(leads.zip(remedies).map(|(lead, remedy)| format!("  {lead}: {remedy}")));
    lines
}

fn last_output(blocker: &Claimant) -> String {
    let when = blocker.last_output_at.map(|time| format!(" {}", words::relative(time))).unwrap_or_default();
    format!("  the last output of {} was \"{}\"{when}", claimant(blocker), blocker.last_output)
}

/// `run ID on HOST`.
pub fn claimant(claimant: &Claimant) -> String {
    match &claimant.host {
        Some(host) => format!("run {} on {host}", claimant.run),
        None => format!("run {}", claimant.run),
    }
}

#[cfg(test)]
mod tests {
    use leasehand_client::{RunId, Wait};

    use super::*;

    #[test]
    fn the_chain_runs_down_to_the_root_cause_and_its_remedy_comes_first() {
        let (mut explanation, mut lock, mut host, mut holder): (Explanation, Wait, Wait, Claimant) = Default::default();
        holder.last_output = "password:".into();
        (lock.text, lock.remedy, lock.blockers) = ("lock repo".into(), "cancel".into(), vec![holder]);
        (host.text, host.remedy) = ("host db-1".into(), "resume".into());
        (explanation.jobs, explanation.hosts) = (3, vec!["web-1".parse().unwrap()]);
        explanation.chain = vec![lock, host];
        let quoted = format!("  the last output of run {} was \"password:\"", RunId::default());
        let first = "3 jobs on web-1 wait for lock repo";
        let expected = [first, &quoted, "  which waits for host db-1", "  to clear it: resume", "  or: cancel"];
        assert_eq!(lines(&explanation), expected);
    }
}
