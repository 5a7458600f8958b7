//! The proto forms of disruption budgets.

use leasehand_types::{Budget, BudgetStatus, OutCause, OutHost};

use super::{Wire, WireError};
use crate::v1;

message!(sdk Budget => v1::Budget { name, hosts, max_out, per, from_config });
message!(sdk BudgetStatus => v1::BudgetStatus { budget, hosts, out_count, out, waiting });
message!(sdk OutHost => v1::OutHost { host, group, cause, run });
choice!(OutCause => v1::OutCause { Offline, Working, Failed } else Failed);
