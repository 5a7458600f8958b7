//! What pending work waits for.

use crate::{AttemptId, HostName, RunId, Timestamp};

words! {
    /// The kinds of thing that work waits for.
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub enum WaitKind {
        /// Nothing but the leader's next commit.
        Dispatch = "dispatch",
        /// An offline or reconnecting host.
        Host = "host",
        /// A draining host.
        Drain = "drain",
        /// A free slot.
        Slot = "slot",
        /// A lock.
        Lock = "lock",
        /// A run lock.
        RunLock = "run_lock",
        /// The end of the run's delay, or of a `wait` step.
        Delay = "delay",
        /// The end of the pause before a retry.
        Retry = "retry",
        /// The time by which a lost attempt is certainly dead, or the end of one that is to be rolled back.
        LostAttempt = "lost_attempt",
        /// Another run.
        Run = "run",
        /// A window.
        Window = "window",
        /// An earlier step, loop item or batch of its own run.
        Step = "step",
        /// A stage that its own needs.
        Stage = "stage",
        /// Somebody to resume the run.
        Pause = "pause",
        /// Room in a disruption budget.
        Budget = "budget",
        /// An event.
        Event = "event",
        /// Somebody's approval.
        Approval = "approval",
    }
}

exhaustive! {
    /// One thing that work waits for.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct Wait {
        /// Its kind.
        pub kind: WaitKind,
        /// The name of the lock, host, run or step, where there is one.
        pub name: String,
        /// The wait in plain words, to follow "waits for".
        pub text: String,
        /// When it will end by itself, if that is known.
        pub until: Option<Timestamp>,
        /// The first few that hold it, or stand ahead in line.
        pub blockers: Vec<Claimant>,
        /// A command that would clear it, or empty.
        pub remedy: String,
    }
}

exhaustive! {
    /// A run or attempt that holds something, or waits for it.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct Claimant {
        /// Its run.
        pub run: RunId,
        /// The attempt, if one has started.
        pub attempt: Option<AttemptId>,
        /// Its host, if it has one.
        pub host: Option<HostName>,
        /// Since when it holds or waits.
        pub since: Timestamp,
        /// The last line that it printed. Only an [`Explanation`] has it.
        pub last_output: String,
        /// When it printed that.
        pub last_output_at: Option<Timestamp>,
    }
}

exhaustive! {
    /// Why some jobs of a run wait.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct Explanation {
        /// How many jobs wait for this reason.
        pub jobs: u32,
        /// The first few of their hosts.
        pub hosts: Vec<HostName>,
        /// The step of the first of them.
        pub step: String,
        /// What they wait for, then what that waits for, down to the root cause.
        pub chain: Vec<Wait>,
    }
}

exhaustive! {
    /// A lock that is held or wanted.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct LockStatus {
        /// Its name.
        pub name: String,
        /// Whether it is a run lock. Those have a name space of their own.
        pub run_lock: bool,
        /// The limit in force.
        pub limit: u32,
        /// The first 100 holders.
        pub holders: Vec<Claimant>,
        /// The first 100 waiters, in order.
        pub waiters: Vec<Claimant>,
        /// How many hold it.
        pub holder_count: u32,
        /// How many wait.
        pub waiter_count: u32,
    }
}
