//! Keeps track of whom the leader is working for, so that a panic can be laid to one run, rule, schedule or host.

use std::fmt;

use super::LeaderContext;
use crate::{HostName, RunId};

/// Whom the leader is working for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Culprit {
    Run(RunId),
    Rule(String),
    /// A rule, while it deals with the event of this number.
    Reaction(String, u64),
    Schedule(String),
    Host(HostName),
    /// A client's request, which the fault alone has ended.
    Request,
}

/// A panic, or a transition that is too large.
#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    pub culprit: Option<Culprit>,
    pub message: String,
    /// The place in the source, for the log.
    pub location: Option<String>,
}

/// Anything that holds the context, and so can say whom it works for.
pub(crate) trait Blame: Sized {
    fn context(&mut self) -> &mut LeaderContext;

    /// Lays a fault in `work` to `culprit`. Calls nest, and the innermost counts.
    fn on_behalf_of<T>(&mut self, culprit: Culprit, work: impl FnOnce(&mut Self) -> T) -> T {
        let outer = self.context().working_for.replace(culprit);
        let result = work(self);
        // A panic skips this line, which leaves the culprit for whoever catches it.
        self.context().working_for = outer;
        result
    }
}

impl Blame for LeaderContext {
    fn context(&mut self) -> &mut LeaderContext {
        self
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.culprit {
            Some(Culprit::Run(id)) => write!(f, "working for run {id}")?,
            Some(Culprit::Rule(name)) => write!(f, "working for rule {name}")?,
            Some(Culprit::Reaction(name, event)) => write!(f, "working for rule {name} on event {event}")?,
            Some(Culprit::Schedule(name)) => write!(f, "working for schedule {name}")?,
            Some(Culprit::Host(name)) => write!(f, "working for host {name}")?,
            Some(Culprit::Request) => write!(f, "working on a request")?,
            None => write!(f, "working")?,
        }
        write!(f, ", the leader met a fault: {}", self.message)
    }
}
