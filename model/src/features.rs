//! Kinds of work that an older build would silently get wrong.
//!
//! Protobuf drops the fields that it does not know. An old leader would therefore skip a new gate, and an old agent would
//! run a step without its new option. So each such addition is a named feature: builds state the ones that they know,
//! work states the ones that it requires, and nothing that lacks one is given that work.

use std::collections::BTreeSet;

use crate::admission::{clipped, ensure};
use crate::{Refusal, Workflow};

/// The store's format until a feature is first used.
pub const BASE_FORMAT: u32 = 1;
/// The names in one list of features.
pub const MAX_FEATURES: usize = 256;
const MAX_NAME_BYTES: usize = 64;

/// Something that the first release does not know.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Feature {
    pub name: &'static str,
    /// The store's format from the feature's first use on. It is above that of every feature of an earlier release.
    pub format: u32,
}

/// What this build knows. The first release's own abilities have no names, because every build has them.
pub const KNOWN: &[Feature] = &[];

pub fn names(features: &[Feature]) -> Vec<String> {
    features.iter().map(|feature| feature.name.to_owned()).collect()
}

/// The format of a store in which all of these are in use.
pub fn format<'a>(features: impl IntoIterator<Item = &'a Feature>) -> u32 {
    features.into_iter().map(|feature| feature.format).fold(BASE_FORMAT, u32::max)
}

/// The first of the required features that is not among the known ones.
pub fn first_missing<'a>(required: &'a [String], known: &[String]) -> Option<&'a str> {
    required.iter().find(|name| !known.contains(name)).map(String::as_str)
}

/// Says that `who`, such as `the agent of web-1`, lacks a feature.
pub fn upgrade_advice(who: &str, feature: &str) -> String {
    format!(
        "{who} does not know the feature {:?}, which this work requires; upgrade it",
        clipped(feature, MAX_NAME_BYTES)
    )
}

pub(crate) fn check(names: &[String]) -> Result<(), Refusal> {
    ensure(names.len() <= MAX_FEATURES && names.iter().all(|name| name.len() <= MAX_NAME_BYTES), || {
        format!("a list of features may have {MAX_FEATURES} names of {MAX_NAME_BYTES} bytes")
    })
}

impl Workflow {
    /// What every controller must know: the workflow's own features, and those of its steps.
    #[doc(hidden)]
    pub fn required_features(&self) -> Vec<String> {
        let all = self.requires.iter().chain(self.all_steps().flat_map(|step| &step.requires));
        BTreeSet::from_iter(all).into_iter().cloned().collect()
    }
}
