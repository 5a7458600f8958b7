//! Reads the files that a target names. The controller does the rest.

use std::fs::File;
use std::io::Read;

use leasehand_model::syntax::target::MAX_LIST_BYTES;
use leasehand_model::syntax::{SyntaxError, Target, expand_lists};

/// Replaces each `@FILE` by its names, and checks the result's form.
pub fn expand(text: &str) -> Result<String, SyntaxError> {
    let expanded = expand_lists(text, |path| {
        let mut bytes = Vec::new();
        let read = File::open(path).and_then(|file| file.take(MAX_LIST_BYTES as u64 + 1).read_to_end(&mut bytes));
        read.map(|_| bytes).map_err(|error| error.to_string())
    })?;
    expanded.parse::<Target>()?;
    Ok(expanded)
}
