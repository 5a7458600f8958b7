//! Keeps a mix of work going through every controller.

use std::sync::Arc;
use std::time::Duration;

use leasehand_client::{Action, Approvers, Client, Step, Workflow};
use leasehand_tests::harness::in_time;
use leasehand_tests::history::Submission;
use tokio::sync::{oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval, sleep};

use super::job::{Task, Temper};
use super::record::Record;

/// The disruption budget that some of the work keeps to.
pub const BUDGET: &str = "two";
/// The user who approves some of it.
pub const APPROVER: &str = "approver";
const PACE: Duration = Duration::from_millis(200);
/// Runs that are under way at once.
const MAX_RUNS: usize = 16;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Plain,
    Locked,
    Limited,
    Retried,
    Cancelled,
    Chatty,
    TimedOut,
    Keyed,
    Hostile,
    Budgeted,
    Gated,
}

const MIX: [Kind; 13] = {
    use Kind::*;
    [Plain, Hostile, Locked, Chatty, Cancelled, Retried, Limited, Keyed, Locked, Cancelled, TimedOut, Budgeted, Gated]
};

pub struct Traffic {
    /// How many of its runs have ended.
    ended: watch::Receiver<usize>,
    stop: oneshot::Sender<()>,
    task: JoinSet<()>,
}

impl Traffic {
    /// A run with the budget and a gated one go first, and to their ends. A fault may leave the budget spent, and a
    /// restore hides the rest of the log from WithinBudget and Approved. Those checkers would otherwise have their cases
    /// only if such a run was quick enough.
    pub async fn start(record: Arc<Record>, clients: Vec<Client>, approver: Client) -> Traffic {
        let mut first = JoinSet::new();
        for kind in [Kind::Budgeted, Kind::Gated] {
            first.spawn(one_run(record.clone(), [clients[0].clone(), clients[0].clone()], approver.clone(), kind));
        }
        in_time("the first runs", first.join_all()).await;
        let ((count, ended), (stop, stopped), mut task) = (watch::channel(0), oneshot::channel(), JoinSet::new());
        task.spawn(drive(record, clients, approver, count, stopped));
        Traffic { ended, stop, task }
    }

    /// Waits until as many more runs have ended as the mix has.
    pub async fn round(&mut self) {
        let enough = *self.ended.borrow() + MIX.len();
        in_time("a round of traffic", self.ended.wait_for(|ended| *ended >= enough)).await.unwrap();
    }

    /// Submits no more, and waits for the end of its runs.
    pub async fn stop(self) {
        drop(self.stop);
        in_time("the traffic's runs to end", self.task.join_all()).await;
    }
}

async fn drive(
    record: Arc<Record>,
    clients: Vec<Client>,
    approver: Client,
    ended: watch::Sender<usize>,
    mut stop: oneshot::Receiver<()>,
) {
    let (mut pace, mut runs, mut turn) = (interval(PACE), JoinSet::new(), 0);
    pace.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            _ = pace.tick(), if runs.len() < MAX_RUNS => {
                let pair = [turn, turn + 1].map(|index| clients[index % clients.len()].clone());
                runs.spawn(one_run(record.clone(), pair, approver.clone(), MIX[turn % MIX.len()]));
                turn += 1;
            }
            Some(run) = runs.join_next() => {
                run.unwrap();
                ended.send_modify(|ended| *ended += 1);
            }
            _ = &mut stop => break,
        }
    }
    runs.join_all().await;
}

/// Submits through one client, and follows through the other.
async fn one_run(record: Arc<Record>, [first, second]: [Client; 2], approver: Client, kind: Kind) {
    if kind == Kind::Hostile {
        return hostile_runs(&record, &first).await;
    }
    let workflow = workflow(&record, kind);
    let run = if kind == Kind::Keyed {
        let submit = |client| record.submit(client, workflow.clone(), &workflow.name);
        tokio::join!(submit(&first), submit(&second)).0
    } else {
        record.submit(&first, workflow, "").await
    };
    let Some(run) = run else { return };
    let meddle = async {
        record.sample(&first, run).await;
        // Some cancels race the start, and the rest find the job running.
        sleep(Duration::from_millis(fastrand::u64(..500).saturating_sub(100))).await;
        match kind {
            Kind::Cancelled => record.cancel(&first, run).await,
            // A restore may have ended the run, and a long outage may have used up its time. It then goes unapproved.
            Kind::Gated => {
                while first
                    .run(&run.to_string())
                    .await
                    .is_ok_and(|run| run.approvals.is_empty() && !run.state.is_final())
                {
                    sleep(PACE).await;
                }
                if let Ok(review) = approver.review(&run.to_string()).await {
                    _ = approver.approve(&review).await;
                }
            }
            _ => record.sample(&second, run).await,
        }
    };
    tokio::join!(record.follow(&second, run, watch::Sender::default()), meddle);
}

/// Asks for work that no build knows, and for work whose template panics the engine once a job expands it.
async fn hostile_runs(record: &Record, client: &Client) {
    let mut unknown = workflow(record, Kind::Hostile);
    unknown.steps[0].requires.push("from the future".into());
    let mut panicking = record.workflow("all", Step::exec(["true"]));
    panicking.templates = true;
    panicking.steps[0].cwd = "{% for c in run.id %}{% with d = c %}{% break %}{% endwith %}{% endfor %}".into();
    record.notes().history.hostile.insert(panicking.name.clone());
    for workflow in [unknown, panicking] {
        let run = client.submit(workflow.clone()).await.ok().map(|made| made.run);
        record.notes().history.submissions.push(Submission { workflow, key: String::new(), run });
        if let Some(run) = run {
            record.follow(client, run, watch::Sender::default()).await;
        }
    }
}

fn workflow(record: &Record, kind: Kind) -> Workflow {
    let (beats, lines, temper) = match kind {
        Kind::Plain | Kind::Keyed | Kind::Retried | Kind::Hostile | Kind::Budgeted | Kind::Gated => {
            (2, 1, Temper::Meek)
        }
        Kind::Locked | Kind::Limited => (5, 1, Temper::Stubborn),
        Kind::Cancelled | Kind::TimedOut => (600, 0, Temper::Forking),
        Kind::Chatty => (30, 40, Temper::Meek),
    };
    let failures = u32::from(kind == Kind::Retried);
    let mut step = record.step(Task { beats, lines, temper, failures, ..Task::default() });
    step.any = !matches!(kind, Kind::Plain | Kind::Limited | Kind::Budgeted | Kind::Gated);
    step.retry_delay = Some(Duration::from_millis(200));
    match kind {
        Kind::Locked => (step.locks, step.retry_lost) = (vec!["one".parse().unwrap()], true),
        Kind::Limited => step.locks = vec!["two:2".parse().unwrap()],
        Kind::Retried => step.retries = 2,
        Kind::TimedOut => step.timeout = Some(Duration::from_millis(300)),
        // In case the cancel never gets through.
        Kind::Cancelled => step.timeout = Some(Duration::from_secs(25)),
        _ => {}
    }
    let mut workflow = record.workflow("all", step);
    if kind == Kind::Budgeted {
        // A fault may leave the budget spent for good.
        (workflow.budget, workflow.timeout) = (BUDGET.into(), Some(Duration::from_secs(5)));
    } else if kind == Kind::Gated {
        let (mut gate, mut approvers) = (Step::default(), Approvers::default());
        (approvers.by, approvers.timeout) = (vec![format!("user/{APPROVER}")], Some(Duration::from_secs(15)));
        (gate.id, gate.action) = ("gate".into(), Action::Approve(approvers));
        workflow.steps.insert(0, gate);
    }
    workflow
}
