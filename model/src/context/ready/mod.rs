//! The leader's due work, shared fairly among users, and within each user's share among their runs, rules and schedules.

mod fair_queue;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use self::fair_queue::FairQueue;
use super::cost::{self, HEAVY, QUANTUM};
use crate::job::SortKey;
use crate::{AttemptId, Moment, RunId};

/// A flow rests this many times as long as its heavy task took.
const REST_FACTOR: u32 = 3;
const MAX_REST: Duration = Duration::from_secs(30);

/// Something that brings the leader work.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Flow {
    Run(RunId),
    Rule(Arc<str>),
    Schedule(Arc<str>),
}

/// One piece of a flow's work. While the leader keeps up, tasks are done in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Task {
    /// Moves the run on.
    Advance,
    /// Sends a start order again, because it may have been lost.
    Resend(AttemptId),
    /// Starts a waiting job, or finds what it waits for.
    Place(SortKey),
    /// Deals with the schedule's due ticks.
    Tick,
    /// Deals with the rule's next event.
    React,
    /// Ends a waiting job of a run that was stopped.
    End(SortKey),
}

/// A task that has been taken. It must be given back to [`ReadyQueue::charge`].
pub(crate) struct Turn {
    pub flow: Flow,
    pub task: Task,
    user: Arc<str>,
}

/// The tasks that are due, and the order in which the leader takes them.
///
/// A flow is opened before it can have tasks, and closed when its run, rule or schedule goes. The leader takes a task
/// with [`ReadyQueue::pop`], does it, and reports its cost with [`ReadyQueue::charge`].
#[derive(Default)]
pub(crate) struct ReadyQueue {
    flows: BTreeMap<Flow, FlowState>,
    tasks: BTreeSet<(Flow, Task)>,
    users: FairQueue<Arc<str>>,
    accounts: BTreeMap<Arc<str>, Account>,
    resting: BTreeSet<(Moment, Flow)>,
}

struct FlowState {
    user: Arc<str>,
    rests_until: Option<Moment>,
    /// Its last task was heavy, so its next may well be.
    heavy: bool,
}

/// One user's flows.
#[derive(Default)]
struct Account {
    flows: FairQueue<Flow>,
    count: usize,
    /// When the last of its flows' rests ends. If they all rested at once, many heavy flows could together still fill
    /// the leader's time, so they rest one after another.
    rested: Moment,
}

impl ReadyQueue {
    /// Makes a flow known as this user's, with no task.
    pub fn open(&mut self, flow: Flow, user: &str) {
        self.close(&flow);
        let user = self.accounts.get_key_value(user).map_or_else(|| Arc::from(user), |(known, _)| known.clone());
        self.accounts.entry(user.clone()).or_default().count += 1;
        self.flows.insert(flow, FlowState { user, rests_until: None, heavy: false });
    }

    /// Forgets a flow and its tasks.
    pub fn close(&mut self, flow: &Flow) {
        while let Some(task) = self.first_task(flow) {
            self.tasks.remove(&(flow.clone(), task));
        }
        self.end_rest(flow);
        let Some(FlowState { user, .. }) = self.flows.remove(flow) else { return };
        self.refresh(&user, flow, 0);
        let Some(account) = self.accounts.get_mut(&user) else { return };
        account.count -= 1;
        if account.count == 0 {
            self.accounts.remove(&user);
        }
    }

    /// Adds a task, unless it is there already or its flow is closed.
    pub fn push(&mut self, flow: Flow, task: Task) {
        let Some(user) = self.flows.get(&flow).map(|state| state.user.clone()) else { return };
        if self.tasks.insert((flow.clone(), task)) && self.first_task(&flow) == Some(task) {
            self.refresh(&user, &flow, 0);
        }
    }

    pub fn advance(&mut self, run: RunId) {
        self.push(Flow::Run(run), Task::Advance);
    }

    /// Advances a run without waiting for the end of its rest, because a stop or a deadline must take effect on time.
    pub fn advance_now(&mut self, run: RunId) {
        self.end_rest(&Flow::Run(run));
        self.advance(run);
    }

    /// Lets a flow go on at once.
    pub fn end_rest(&mut self, flow: &Flow) {
        let Some(state) = self.flows.get_mut(flow) else { return };
        if let Some(until) = state.rests_until.take() {
            let user = state.user.clone();
            self.resting.remove(&(until, flow.clone()));
            // On a slow machine the rest is over by the time the heavy task is. If the flow came back as a light one,
            // its older tasks would then always go before a newer run's. So it comes back as a backlogged one.
            self.refresh(&user, flow, QUANTUM);
        }
    }

    /// Whether the next task is of a flow whose last one was heavy. None if there is no task.
    pub fn next_is_heavy(&mut self, now: Moment) -> Option<bool> {
        while let Some((_, flow)) = self.resting.first().filter(|(until, _)| *until <= now).cloned() {
            self.end_rest(&flow);
        }
        self.peek().map(|turn| self.flows[&turn.flow].heavy)
    }

    pub fn pop(&mut self) -> Option<Turn> {
        let turn = self.peek()?;
        self.users.take_turn(&turn.user);
        self.accounts.get_mut(&turn.user)?.flows.take_turn(&turn.flow);
        self.tasks.remove(&(turn.flow.clone(), turn.task));
        Some(turn)
    }

    /// Ends a turn. If it was heavy, returns when its flow may go on.
    pub fn charge(&mut self, Turn { flow, task, user }: Turn, cost: u64, now: Moment) -> Option<Moment> {
        let mut rest = None;
        if let Some((state, account)) = self.flows.get_mut(&flow).zip(self.accounts.get_mut(&user)) {
            // The other tasks are never repeated for each job, and a stop must not wait for a rest.
            state.heavy = cost > HEAVY && !matches!(task, Task::Advance | Task::End(_));
            if state.heavy {
                // Runs that were submitted together are often alike, and a later one must not wait while each of
                // them shows that it is heavy too.
                if account.flows.is_light(&flow) {
                    account.flows.demote_light();
                }
                // `now` is when the task began, so the wait covers the task itself too.
                let wait = cost::duration(cost) * (REST_FACTOR + 1);
                account.rested = (account.rested.max(now) + wait).min(now + MAX_REST);
                rest = Some(account.rested);
            }
        }
        if let Some(until) = rest {
            self.rest(&flow, until);
        }
        self.refresh(&user, &flow, cost);
        rest
    }

    /// Holds a flow's tasks back.
    pub fn rest(&mut self, flow: &Flow, until: Moment) {
        let Some(state) = self.flows.get_mut(flow) else { return };
        if let Some(earlier) = state.rests_until.replace(until) {
            self.resting.remove(&(earlier, flow.clone()));
        }
        self.resting.insert((until, flow.clone()));
        let user = state.user.clone();
        self.refresh(&user, flow, 0);
    }

    /// When a flow that has tasks may next go on.
    pub fn next_deadline(&self) -> Option<Moment> {
        self.resting.first().map(|(until, _)| *until)
    }

    pub fn task_count(&self) -> usize {
        self.tasks.len()
    }

    /// The size of its largest index.
    pub fn len(&self) -> usize {
        [self.flows.len(), self.tasks.len(), self.accounts.len(), self.resting.len()].into_iter().max().unwrap_or(0)
    }

    fn peek(&self) -> Option<Turn> {
        let (user, _) = self.users.peek()?;
        let (flow, task) = self.accounts[user].flows.peek()?;
        Some(Turn { flow: flow.clone(), task, user: user.clone() })
    }

    fn first_task(&self, flow: &Flow) -> Option<Task> {
        let (found, task) = self.tasks.range((flow.clone(), Task::Advance)..).next()?;
        (found == flow).then_some(*task)
    }

    /// Tells both levels what the flow has spent, and what it would do next.
    fn refresh(&mut self, user: &Arc<str>, flow: &Flow, cost: u64) {
        let is_awake = self.flows.get(flow).is_some_and(|state| state.rests_until.is_none());
        let next = self.first_task(flow).filter(|_| is_awake);
        let Some(account) = self.accounts.get_mut(user) else { return };
        account.flows.update(flow, next, cost);
        self.users.update(user, account.flows.peek().map(|(_, task)| task), cost);
    }
}

#[cfg(test)]
mod tests {
    use std::cmp::Reverse;

    use super::*;
    use crate::JobKey;

    fn run(number: u64) -> Flow {
        Flow::Run(RunId::new(number, 0))
    }

    /// Opens a run's flow with so many jobs to place.
    fn add(queue: &mut ReadyQueue, number: u64, user: &str, priority: i32, jobs: u32) {
        queue.open(run(number), user);
        for lane in 0..jobs {
            let job = JobKey { lane, ..Default::default() };
            let key = SortKey { priority: Reverse(priority), since: Moment(0), run: RunId::new(number, 0), job };
            queue.push(run(number), Task::Place(key));
        }
    }

    /// The flows of the next so many turns, each of which costs what `cost` says.
    fn turns(queue: &mut ReadyQueue, count: usize, cost: impl Fn(&Flow) -> u64) -> Vec<Flow> {
        let take = |_| {
            let turn = queue.pop()?;
            let flow = turn.flow.clone();
            queue.charge(turn, cost(&flow), Moment(0));
            Some(flow)
        };
        (0..count).map_while(take).collect()
    }

    #[test]
    fn light_work_goes_by_priority_whoever_owns_it() {
        let mut queue = ReadyQueue::default();
        for (number, user, priority) in [(1, "ann", 0), (2, "bob", 2), (3, "ann", 1)] {
            add(&mut queue, number, user, priority, 2);
        }
        assert_eq!(turns(&mut queue, 9, |_| 1), [2, 2, 3, 3, 1, 1].map(run));
    }

    #[test]
    fn a_new_run_does_not_wait_for_its_own_users_backlog() {
        let mut queue = ReadyQueue::default();
        (1..=100).for_each(|number| add(&mut queue, number, "ann", 9, 10));
        turns(&mut queue, 200, |_| QUANTUM);
        add(&mut queue, 101, "ann", 0, 1);
        assert!(turns(&mut queue, 2, |_| QUANTUM).contains(&run(101)));
    }

    #[test]
    fn backlogged_users_get_equal_cost_however_many_runs_each_has() {
        let mut queue = ReadyQueue::default();
        (1..=50).for_each(|number| add(&mut queue, number, "ann", 9, 100));
        add(&mut queue, 51, "bob", 0, 5_000);
        let cost = |flow: &Flow| if *flow == run(51) { QUANTUM / 10 } else { QUANTUM };
        let taken = turns(&mut queue, 1_100, cost);
        let bobs = taken.iter().filter(|flow| **flow == run(51)).count();
        assert!((990..=1_010).contains(&bobs), "{bobs}");
    }

    #[test]
    fn a_new_run_passes_heavy_ones_that_have_rested_or_have_yet_to_show_their_cost() {
        let mut queue = ReadyQueue::default();
        (1..=10).for_each(|number| add(&mut queue, number, "ann", 9, 100));
        turns(&mut queue, 1, |_| 2 * HEAVY);
        assert!(queue.next_is_heavy(Moment(1_000)).is_some());
        add(&mut queue, 11, "ann", 0, 1);
        assert!(turns(&mut queue, 2, |_| 2 * HEAVY).contains(&run(11)));
    }

    #[test]
    fn the_last_rule_has_its_turns_beside_ones_that_keep_getting_events() {
        let rule = |number| Flow::Rule(format!("rule-{number}").into());
        let mut queue = ReadyQueue::default();
        (0..10).for_each(|number| queue.open(rule(number), "ann"));
        let mut taken = Vec::new();
        for _ in 0..100 {
            (0..10).for_each(|number| queue.push(rule(number), Task::React));
            taken.extend(turns(&mut queue, 1, |_| 400));
        }
        assert_eq!(taken.iter().filter(|flow| **flow == rule(9)).count(), 10);
    }

    #[test]
    fn a_users_heavy_flows_rest_one_after_another() {
        let mut queue = ReadyQueue::default();
        (1..=2).for_each(|number| add(&mut queue, number, "ann", 0, 5));
        let ten_ms = 200_000;
        assert_eq!(turns(&mut queue, 9, |_| ten_ms), [run(1), run(2)]);
        assert_eq!((queue.next_is_heavy(Moment(39)), queue.next_deadline()), (None, Some(Moment(40))));
        assert_eq!((queue.next_is_heavy(Moment(40)), queue.next_deadline()), (Some(true), Some(Moment(80))));
        (1..=2).for_each(|number| queue.close(&run(number)));
        assert_eq!((queue.len(), queue.next_is_heavy(Moment(99))), (0, None));
    }
}
