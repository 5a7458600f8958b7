//! Keeps text from events and hosts from becoming shell code, or leaving the directory that a path names.
//!
//! `taint` finds the expressions of a template that may hold such text. A *guarded* compilation wraps each of them in a
//! filter, which sets its value aside and writes a placeholder. [`check`] then knows which parts of the output came
//! from where, and judges each in its surroundings. That output is thrown away: the job gets the ordinary expansion, so
//! the guard can refuse a text but never alter one.

mod shell;
mod taint;

use std::cell::RefCell;
use std::ops::Range;

use minijinja::value::{Object, ValueKind};
use minijinja::{Environment, Error, State, Value};

pub(crate) use self::shell::{ShellText, is_shell};
pub use self::taint::{Sources, Taint, Taints};
use super::weight::{self, Purpose};
use super::{Meter, inserted_text, tag_at};
use crate::admission::clipped;

/// The filter that sets a value aside. No template can name it.
pub const SET_ASIDE: &str = "<set-aside>";
/// It stands before and after the number of a value that was set aside. No argument or path can hold one.
const DELIMITER: char = '\0';

thread_local! {
    static VALUES: RefCell<Vec<Option<(String, Site)>>> = RefCell::default();
}

/// What a text is for, which decides what untrusted text may do in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Guard {
    Shell(ShellText),
    Path,
    /// The first word of a command.
    Program,
    /// The host that `ssh` connects to. An option in its place can name a command to run.
    Destination,
    /// No value is out of place, and rights are checked when the job starts, so this only gives a warning.
    Account,
}

/// A place at which a template inserts a value that may be untrusted.
#[derive(Clone, Copy, Debug)]
pub struct Site {
    pub taint: Taint,
    /// The value is an operand of `~`, which writes lists and maps differently from `{{ }}`.
    pub is_concatenated: bool,
    /// A position within its tag, in bytes from the start of the source.
    pub offset: usize,
}

/// A part of the output that a [`Site`] wrote.
struct Insertion {
    range: Range<usize>,
    site: Site,
}

impl Object for Site {}

pub fn install(environment: &mut Environment<'_>) {
    environment.add_filter(SET_ASIDE, set_aside);
}

/// Forgets the values of a template that has ended.
pub fn reset() {
    VALUES.take();
}

/// Judges the output of the guarded template that has just run. `untrusted` is what counts as such for this job.
pub(crate) fn check(guard: Guard, output: &str, source: &str, untrusted: Sources, meter: &Meter) -> Result<(), String> {
    let (text, mut insertions) = put_back(output).ok_or("the text holds a NUL character")?;
    meter.charge(text.len() as u64 / 2);
    insertions.iter_mut().for_each(|insertion| insertion.site.taint = insertion.site.taint.only(untrusted));
    insertions.retain(|insertion| !insertion.site.taint.is_trusted());
    let is_from_event = |insertion: &Insertion| insertion.site.taint.all().has_event();
    let leading = insertions.first().filter(|first| first.range.start == 0);
    let (culprit, harm, remedy) = match guard {
        Guard::Shell(kind) => {
            let values = insertions.iter().map(|one| (one.range.clone(), one.site.taint.is_quoted()));
            let remedy = "pass it through `env`, or write `| quote` outside any quotes; `| safe` lets it be code";
            (shell::find_code(&text, kind, values).map(|index| &insertions[index]), "become shell code", remedy)
        }
        Guard::Program if leading.is_some_and(is_from_event) => (leading, "name the program", "`| safe` allows that"),
        Guard::Path | Guard::Program => {
            // Where the template names no directory, a host may name one of its own, as `mktemp` does. An event may
            // not.
            let absolute = leading.filter(|first| is_from_event(first) && text.starts_with('/'));
            (absolute.or_else(|| find_parent(&text, &insertions)), "leave the path's directory", "`| safe` allows that")
        }
        Guard::Destination => {
            (leading.filter(|_| text.starts_with('-')), "be an option of ssh", "`| safe` allows that")
        }
        Guard::Account => return Ok(()),
    };
    let Some(Insertion { range, site }) = culprit else { return Ok(()) };
    let (value, origin) = (clipped(&text[range.clone()], 60), site.taint.all().describe());
    Err(format!("the text {value:?} from {origin} would {harm}, in `{}`; {remedy}", tag_at(source, site.offset)))
}

/// Tells the author of a template about a site at which [`check`] could fail a job.
pub(crate) fn warning(guard: Guard, site: &Site, source: &str, untrusted: Sources) -> Option<String> {
    let taint = site.taint.only(untrusted);
    let consequence = match guard {
        _ if taint.is_trusted() => return None,
        Guard::Shell(_) if taint.is_quoted() => return None,
        Guard::Shell(_) => {
            "shell code, and a job whose value would be code fails; pass it through `env`, or write `| quote`, or \
             `| safe` if it is meant to be code"
        }
        Guard::Path => "a path, and a job whose value would leave the directory fails; `| safe` allows any value",
        Guard::Program => {
            "a program's name, and a job whose value could name any program fails; `| safe` allows any value"
        }
        Guard::Destination => "ssh's destination, and a job whose value is an option fails; `| safe` allows any value",
        Guard::Account => "`user`, so it can choose root; write `| safe` if that is meant",
    };
    Some(format!("`{}` puts text from {} into {consequence}", tag_at(source, site.offset), taint.all().describe()))
}

fn set_aside(state: &State, value: Value, site: &Site) -> Result<Value, Error> {
    // These are harmless anywhere. An empty value must also stay what it is, for an `or` or a `default` that follows.
    if !value.is_true() || matches!(value.kind(), ValueKind::Bool | ValueKind::Number) {
        return Ok(value);
    }
    weight::charge_traversal(state, std::slice::from_ref(&value), Purpose::Operand)?;
    let text = if site.is_concatenated { value.to_string() } else { inserted_text(&value)? };
    state.consume_fuel(text.len() as u64 / 64)?;
    Ok(VALUES.with_borrow_mut(|values| {
        values.push(Some((text, *site)));
        format!("{DELIMITER}{}{DELIMITER}", values.len() - 1).into()
    }))
}

/// Replaces each placeholder with its value. Returns `None` if the output has delimiters of its own.
fn put_back(output: &str) -> Option<(String, Vec<Insertion>)> {
    let mut values = VALUES.take();
    if values.is_empty() {
        return Some((output.to_owned(), Vec::new()));
    }
    let (mut text, mut insertions) = (String::new(), Vec::new());
    for (index, part) in output.split(DELIMITER).enumerate() {
        if index % 2 == 0 {
            text.push_str(part);
        } else {
            let (value, site) = values.get_mut(part.parse::<usize>().ok()?)?.take()?;
            insertions.push(Insertion { range: text.len()..text.len() + value.len(), site });
            text.push_str(&value);
        }
    }
    Some((text, insertions))
}

/// The first insertion that has a share in a `..` of the path, or in a slash next to one.
fn find_parent<'i>(path: &str, insertions: &'i [Insertion]) -> Option<&'i Insertion> {
    let mut start = 0;
    path.split('/').find_map(|part| {
        let (from, to) = (start, start + part.len());
        start = to + 1;
        if part != ".." {
            return None;
        }
        let first = insertions.partition_point(|insertion| insertion.range.end < from);
        insertions.get(first).filter(|insertion| insertion.range.start <= to)
    })
}

#[cfg(test)]
mod tests;
