//! Accepts work that requires a [feature](crate::features) only where nothing could ignore that feature.

use serde_json::json;

use crate::admission::ensure;
use crate::context::LeaderContext;
use crate::features::{self, first_missing};
use crate::fleet::Fleet;
use crate::records::{EnabledFeatures, Record};
use crate::{Event, Refusal};

/// The features that the cluster has used.
#[derive(Default)]
pub(crate) struct Features {
    enabled: EnabledFeatures,
}

impl Features {
    pub fn load(&mut self, enabled: EnabledFeatures) {
        self.enabled = enabled;
    }

    /// Records the first use of features. From then on, a controller that lacks one can neither join nor lead.
    pub fn enable(
        &mut self,
        cx: &mut LeaderContext,
        fleet: &Fleet,
        required: &[String],
        user: &str,
    ) -> Result<(), Refusal> {
        fleet.check_features(cx, required)?;
        let mut added: Vec<_> = required.iter().filter(|name| !self.enabled.names.contains(name)).cloned().collect();
        if added.is_empty() {
            return Ok(());
        }
        added.sort();
        added.dedup();
        let mut names = [&self.enabled.names[..], &added].concat();
        names.sort();
        let in_use = cx.config.features.iter().filter(|feature| names.iter().any(|name| name == feature.name));
        self.enabled = EnabledFeatures { format: features::format(in_use), names };
        cx.put(Record::Features(self.enabled.clone()));
        // Old clients read an event of no known kind as `other`, and `cluster/` has always been reserved.
        let event =
            Event { tag: "cluster/features/enabled".into(), source: format!("user/{user}"), ..Event::default() };
        cx.event(event.data(json!({"features": added, "format": self.enabled.format})));
        Ok(())
    }

    /// The format that the store's marker must have at least.
    pub fn store_format(&self) -> u32 {
        self.enabled.format.max(features::BASE_FORMAT)
    }

    /// A feature that the cluster uses and this build lacks.
    pub fn missing(&self, cx: &LeaderContext) -> Option<String> {
        first_missing(&self.enabled.names, &features::names(cx.config.features)).map(str::to_owned)
    }
}

/// A client drops what it does not know from a definition that it lists, and would put the rest back as if it were
/// whole. So it may not replace a stored definition that uses a feature that it lacks.
pub(super) fn check_client(noun: &str, required: &[String], known: &[String]) -> Result<(), Refusal> {
    let missing = first_missing(required, known);
    ensure(missing.is_none(), || {
        format!(
            "the stored {noun} uses the feature {:?}, which this client does not know and would drop; upgrade the \
             client, or remove the {noun} first",
            missing.unwrap_or_default()
        )
    })
}
