//! Finds the term of a target that does not fit the fleet, and the spelling that would.

use std::collections::{BTreeSet, HashSet};

use super::{Candidate, Term, readings};
use crate::syntax::error::{did_you_mean, escape, nearest, quote};
use crate::syntax::names::{FACT_PREFIX, HostName};

/// How many names or values a message lists.
const MAX_LISTED: usize = 5;

const SEE_HOSTS: &str = "`leasehand hosts` lists the fleet";

/// An unknown name, plain or in a range, or a negated term that excludes nothing.
pub(super) fn mistake(terms: &[(&Term, bool)], fleet: &[Candidate<'_>]) -> Option<String> {
    let mut known: Option<HashSet<&str>> = None;
    terms.iter().find_map(|&(term, negated)| match term {
        Term::Names(names) => {
            let known = known.get_or_insert_with(|| fleet.iter().map(|host| host.name.as_str()).collect());
            let mut unknown = names.iter().map(HostName::as_str).filter(|name| !known.contains(name));
            let first = unknown.next()?;
            let others = match unknown.collect::<Vec<_>>() {
                others if others.is_empty() => String::new(),
                others => format!(", nor {}", sample(others)),
            };
            Some(format!("no host is named {}{}{others}; {SEE_HOSTS}", quote(first), name_hint(first, fleet)))
        }
        Term::Range(range) => {
            let known = known.get_or_insert_with(|| fleet.iter().map(|host| host.name.as_str()).collect());
            // Only a range that repeats itself has so many known names. The bound keeps the work in step with the
            // fleet's size, by which it is charged.
            let first = range.names().take(2 * fleet.len() + 64).find(|name| !known.contains(name.as_str()))?;
            let (hint, range) = (name_hint(&first, fleet), quote(range.text()));
            Some(format!("no host is named {}{hint}, which is in {range}; {SEE_HOSTS}", quote(&first)))
        }
        _ if negated && is_idle(term, fleet) => {
            Some(format!("{}, so {} would exclude nothing", unmatched(term, fleet), quote(&format!("!{term}"))))
        }
        _ => None,
    })
}

/// Why a target that has no such mistake chose no host.
pub(super) fn no_match(terms: &[(&Term, bool)], fleet: &[Candidate<'_>]) -> String {
    match terms.iter().find(|(term, _)| is_idle(term, fleet)) {
        Some((term, _)) => format!("{}; {SEE_HOSTS}", unmatched(term, fleet)),
        None => format!("no host matches all of it at once (`&` means both, and `|` either); {SEE_HOSTS}"),
    }
}

fn is_idle(term: &Term, fleet: &[Candidate<'_>]) -> bool {
    !fleet.iter().any(|host| term.matches(host))
}

fn unmatched(term: &Term, fleet: &[Candidate<'_>]) -> String {
    let hint = match term {
        Term::Glob(pattern) => glob_hint(pattern, fleet),
        Term::Label { key, value } => pair_hint(key, value, fleet),
        Term::Fact { key, value } => pair_hint(&format!("{FACT_PREFIX}{key}"), value, fleet),
        Term::All | Term::Names(_) | Term::Range(_) => String::new(),
    };
    format!("no host matches {}{hint}", quote(&term.to_string()))
}

/// A bare word may be a label's value (`role=web,db`), a misspelt name, or the start of some names.
fn name_hint(name: &str, fleet: &[Candidate<'_>]) -> String {
    let names = || fleet.iter().map(|host| host.name.as_str());
    let label = fleet.iter().flat_map(|host| host.labels).find(|(_, value)| value.eq_ignore_ascii_case(name));
    let spelling = label
        .map(|(key, value)| format!("{key}={value}"))
        .or_else(|| nearest(name, names().chain(["all"])).map(str::to_owned))
        .or_else(|| names().any(|known| known.starts_with(name)).then(|| format!("{name}*")));
    did_you_mean(spelling)
}

/// Compares the text before the first wildcard with the start of each name.
fn glob_hint(pattern: &str, fleet: &[Candidate<'_>]) -> String {
    let (stem, tail) = pattern.split_at(pattern.find(['*', '?']).unwrap_or(0));
    let lengths = [stem.len(), stem.len() + 1, stem.len().saturating_sub(1).max(1)];
    let stems = lengths.into_iter().flat_map(|end| fleet.iter().filter_map(move |host| host.name.as_str().get(..end)));
    let spelling = nearest(stem, stems).map(|stem| format!("{stem}{tail}"));
    did_you_mean(spelling.filter(|spelling| !is_idle(&Term::Glob(spelling.clone()), fleet)))
}

/// `key` is spelt as in a target, so a fact's has its prefix.
fn pair_hint(key: &str, value: &str, fleet: &[Candidate<'_>]) -> String {
    let values: BTreeSet<&str> = match key.strip_prefix(FACT_PREFIX) {
        Some(fact) => fleet.iter().filter_map(|host| host.facts.get(fact)).flat_map(|found| readings(found)).collect(),
        None => fleet.iter().filter_map(|host| host.labels.get(key)).map(String::as_str).collect(),
    };
    if !values.is_empty() {
        return match nearest(value, &values) {
            Some(near) => did_you_mean(Some(format!("{key}={near}"))),
            None => format!(" (the values of {} are {})", escape(key), sample(values.into_iter().collect())),
        };
    }
    let labels: BTreeSet<&String> = fleet.iter().flat_map(|host| host.labels.keys()).collect();
    let facts: BTreeSet<&String> = fleet.iter().flat_map(|host| host.facts.keys()).collect();
    let keys: Vec<String> =
        labels.into_iter().cloned().chain(facts.into_iter().map(|fact| format!("{FACT_PREFIX}{fact}"))).collect();
    // A label may have been taken for a fact, or a fact for a label.
    let swapped = key.strip_prefix(FACT_PREFIX).map_or_else(|| format!("{FACT_PREFIX}{key}"), str::to_owned);
    match keys.iter().find(|known| **known == swapped).or_else(|| nearest(key, &keys)) {
        Some(near) => did_you_mean(Some(format!("{near}={value}"))),
        None if keys.is_empty() => String::new(),
        None => format!(" (the keys are {})", sample(keys.iter().map(String::as_str).collect())),
    }
}

fn sample(items: Vec<&str>) -> String {
    let shown = items.iter().take(MAX_LISTED).map(|item| quote(item)).collect::<Vec<_>>().join(", ");
    match items.len().saturating_sub(MAX_LISTED) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
