//! etcd's default limits, which both stores enforce so that what works on one controller works in a cluster.

use std::collections::HashSet;

use super::{Op, Precondition, Result, StoreError};

/// The most writes in one commit, and the most preconditions.
pub const MAX_OPS: usize = 128;
/// The most bytes of keys and values in one commit. The rest of etcd's 1.5 MiB is left for framing.
pub const MAX_COMMIT_BYTES: usize = 1_500_000;
/// The most items in one page.
pub const MAX_PAGE: usize = 1000;

pub(super) fn page_limit(limit: usize) -> usize {
    if limit == 0 { MAX_PAGE } else { limit.min(MAX_PAGE) }
}

/// Refuses a commit that is over etcd's limits, names an empty key or writes a key twice.
pub fn check_commit(preconditions: &[Precondition], ops: &[Op]) -> Result<()> {
    for (count, what) in [(preconditions.len(), "guards"), (ops.len(), "writes")] {
        if count > MAX_OPS {
            return Err(StoreError::TooLarge(format!("a commit has {count} {what}, and the limit is {MAX_OPS}")));
        }
    }
    let bytes = preconditions
        .iter()
        .map(|precondition| precondition.key().len())
        .chain(ops.iter().map(Op::size))
        .sum::<usize>();
    if bytes > MAX_COMMIT_BYTES {
        return Err(StoreError::TooLarge(format!("a commit has {bytes} bytes, and the limit is {MAX_COMMIT_BYTES}")));
    }
    if preconditions.iter().map(Precondition::key).chain(ops.iter().filter_map(Op::key)).any(str::is_empty) {
        return Err(StoreError::Broken("a commit names an empty key".into()));
    }
    let mut written = HashSet::new();
    let in_deleted_span = |key| ops.iter().any(|op| matches!(op, Op::DeleteSpan(span) if span.contains(key)));
    for op in ops {
        if let Some(key) = op.key()
            && (!written.insert(key) || matches!(op, Op::Put { .. }) && in_deleted_span(key))
        {
            return Err(StoreError::Broken(format!("a commit writes {key:?} twice")));
        }
    }
    Ok(())
}

impl Precondition {
    pub(super) fn key(&self) -> &str {
        let (Self::Absent(key) | Self::Created(key, _) | Self::Modified(key, _)) = self;
        key
    }
}

impl Op {
    /// What it counts towards [`MAX_COMMIT_BYTES`].
    pub fn size(&self) -> usize {
        match self {
            Self::Put { key, value, .. } => key.len() + value.len(),
            Self::Delete(key) => key.len(),
            Self::DeleteSpan(span) => span.start.len() + span.end.len(),
        }
    }

    fn key(&self) -> Option<&str> {
        match self {
            Self::Put { key, .. } | Self::Delete(key) => Some(key),
            Self::DeleteSpan(_) => None,
        }
    }
}
