//! What the output of a step is held to if that step was given the text of a runbook's caller.
//!
//! No analysis can follow a value through a program. Holding such an output to every rule for a caller's text would
//! refuse a path from `mktemp`, so it is held only to the two that an honest output seldom breaks.

use super::caller::{AROUND_PATH, AROUND_PATH_IN_CODE};
use super::trace::Insertion;
use super::{Argument, Breach, Guard, find_parent};

const REMEDY: &str = "its step was given a caller's text, and may have passed that on; `| safe` allows it";
const OPTION_REMEDY: &str =
    "its step was given a caller's text, and may have passed that on; a `--` before it, or `| safe`, allows it";

/// Finds an output that would be an option, or make a `..`.
pub fn find_breach<'i>(guard: Guard, text: &str, outputs: &'i [Insertion]) -> Option<Breach<'i>> {
    let (option, around) = match guard {
        Guard::Argument(kind) => {
            let leading = outputs.first().filter(|output| output.range.start == 0);
            (leading.filter(|_| kind != Argument::Operand && text.starts_with('-')), &AROUND_PATH[..])
        }
        Guard::Shell(_) | Guard::Remote { .. } | Guard::Input(_) => {
            (outputs.iter().find(|output| is_option_in_code(text, output)), &AROUND_PATH_IN_CODE[..])
        }
        // The rules for a host's text say enough about these.
        Guard::Path | Guard::Program | Guard::Destination | Guard::Account(_) | Guard::Target => return None,
    };
    let parent = || find_parent(text, around, outputs).map(|culprit| (culprit, "leave a path's directory", REMEDY));
    option.map(|culprit| (culprit, "be an option", OPTION_REMEDY)).or_else(parent)
}

/// Whether it begins a word with a dash, in a command that has had no `--`.
fn is_option_in_code(text: &str, Insertion { range, .. }: &Insertion) -> bool {
    let before = text[..range.start].trim_end_matches(['\'', '"']);
    let command = || before.rsplit(['\n', ';', '&', '|', '(']).next().unwrap_or_default();
    text[range.clone()].trim_start_matches('\'').starts_with('-')
        && (before.is_empty() || before.ends_with(char::is_whitespace))
        && !command().split_whitespace().rev().any(|word| word == "--")
}
