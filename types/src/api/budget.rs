//! Disruption budgets, as admins write and see them.

use crate::{HostName, RunId};

exhaustive! {
    /// How many of some hosts may be out of service at once.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct Budget {
        /// Its name. Setting a budget replaces one of the same name.
        pub name: String,
        /// The hosts that it covers, by their names and labels.
        pub hosts: String,
        /// How many may be out, such as `2` or `10%`. A share is at least one host.
        pub max_out: String,
        /// A label. If it is given, the limit applies to the hosts of each value separately.
        pub per: String,
        /// `config apply` made it, and so may prune it.
        pub from_config: bool,
    }
}

exhaustive! {
    /// A budget and what uses it up.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct BudgetStatus {
        /// The budget.
        pub budget: Budget,
        /// How many hosts it covers.
        pub hosts: u32,
        /// How many of those are out.
        pub out_count: u32,
        /// The first 100 of them.
        pub out: Vec<OutHost>,
        /// How many stages of runs wait for it.
        pub waiting: u32,
    }
}

exhaustive! {
    /// A host that counts against a budget.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct OutHost {
        /// The host.
        pub host: HostName,
        /// Its value of the budget's `per` label, or empty.
        pub group: String,
        /// Why it is out.
        pub cause: OutCause,
        /// The run that works on it, or that failed there.
        pub run: Option<RunId>,
    }
}

words! {
    /// Why a host counts against a budget.
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub enum OutCause {
        /// It is offline.
        Offline = "offline",
        /// A run with this budget has it in its current batch.
        Working = "working",
        /// Such a run started on it and did not succeed there.
        Failed = "failed",
    }
}

impl Budget {
    /// A budget for all the hosts that `hosts` matches together.
    pub fn new(name: impl Into<String>, hosts: impl Into<String>, max_out: impl Into<String>) -> Budget {
        Budget {
            name: name.into(),
            hosts: hosts.into(),
            max_out: max_out.into(),
            per: String::new(),
            from_config: false,
        }
    }
}
