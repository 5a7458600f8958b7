//! The one way for a test to say that this machine cannot run it.
//!
//! It uses only the standard library, so the tests of crates that do not depend on this one include the file by path.

use std::io::{self, Write};
use std::{env, thread};

/// Where this variable is set and not empty, as `.ci/run` sets it, a skipped test is a failure.
const FORBIDDEN: &str = "LEASEHAND_TEST_NO_SKIP";

/// Says that the calling test, which must then return, cannot run here. `needs` completes "it needs".
///
/// # Panics
///
/// If `LEASEHAND_TEST_NO_SKIP` is set.
#[track_caller]
pub fn skip(needs: &str) {
    let test = thread::current().name().unwrap_or("a test").to_owned();
    let allowed = env::var_os(FORBIDDEN).is_none_or(|value| value.is_empty());
    assert!(allowed, "{test} needs {needs}, and {FORBIDDEN} forbids skipping it");
    // The test runner hides what a passing test prints through the macros, so this writes to the stream itself.
    let _ = writeln!(io::stderr(), "\n*** SKIPPED {test}: it needs {needs} ***");
}
