//! Names the run whose job this program is, as the parent of what it submits.

use leasehand_proto::{Wire, v1};

use crate::retry::Effect;
use crate::{Client, Result, RunId};

impl Client {
    /// An older controller may drop the parent, which only listings show. It must not drop `cancels_child`.
    pub(crate) async fn parent_claim(&self, cancels_child: bool) -> Result<Option<v1::Parent>> {
        let Some(run) = enclosing_run() else { return Ok(None) };
        if cancels_child {
            self.require_stages(Effect::Change).await?;
        }
        Ok(Some(v1::Parent { run: run.to_wire(), cancels_child }))
    }
}

pub(crate) fn enclosing_run() -> Option<RunId> {
    std::env::var("LEASEHAND_RUN").ok()?.parse().ok()
}
