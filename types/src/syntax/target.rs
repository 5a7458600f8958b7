//! Targets: expressions that choose hosts by name, label and fact.

mod explain;
mod list;
mod parse;
mod range;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

pub use list::{MAX_LIST_BYTES, expand_lists, names_from_list};
pub use range::{MAX_RANGE_NAMES, split_at_colon};

use self::range::NameRange;
use super::error::{SyntaxError, quote};
use super::glob;
use super::names::{FACT_PREFIX, HostName};

/// The longest target, in bytes, once its lists are expanded.
pub const MAX_TARGET_TEXT: usize = 1 << 20;
/// The deepest nesting of `(` and `!`.
pub const MAX_TARGET_DEPTH: usize = 32;
/// The most terms, each of which is tried on every host. A union of plain names counts as one, however long.
pub const MAX_TARGET_TERMS: usize = 256;

/// A host as a target sees it. The keys of both maps are in lower case, and those of `facts` have no `fact.` prefix.
#[derive(Clone, Copy, Debug)]
pub struct Candidate<'a> {
    /// The host's name.
    pub name: &'a HostName,
    /// What admins say of the host.
    pub labels: &'a BTreeMap<String, String>,
    /// What the host says of itself.
    pub facts: &'a BTreeMap<String, String>,
}

/// A choice of hosts, such as `web-*&env=prod&!web-3`. Cheap to clone; it displays as it was typed.
///
/// A term is `all`, a name, a glob, a range such as `web-[01:10]`, `LABEL=VALUE` or `fact.NAME=VALUE`, and values may
/// be globs. `!` binds tighter than `&`, then `|` or `,`; parentheses group. Only the values of labels depend on
/// letter case.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    text: Arc<str>,
    expr: Arc<Expr>,
}

#[derive(Debug, PartialEq, Eq)]
enum Expr {
    Term(Term),
    Not(Box<Expr>),
    And(Vec<Expr>),
    Or(Vec<Expr>),
}

#[derive(Debug, PartialEq, Eq)]
enum Term {
    All,
    /// A union of plain names, kept as a set so that a long list costs one look-up for each host.
    Names(BTreeSet<HostName>),
    Range(NameRange),
    Glob(String),
    Label {
        key: String,
        value: String,
    },
    Fact {
        key: String,
        value: String,
    },
}

impl Target {
    /// The hosts that match, in the fleet's order.
    ///
    /// It is an error if there are none, if a name that is listed or in a range is unknown, or if a negated term matches
    /// no host: a mistake there would quietly run on the very hosts that it was meant to spare.
    pub fn select<'a>(&self, fleet: impl Iterator<Item = Candidate<'a>> + Clone) -> Result<Vec<HostName>, SyntaxError> {
        let fleet: Vec<Candidate<'a>> = fleet.collect();
        let refuse = |problem| SyntaxError::new(format!("target {}: {problem}", quote(&self.text)));
        if fleet.is_empty() {
            return Err(refuse("no host matches, as none is enrolled; start with `leasehand token create`".to_owned()));
        }
        let terms = self.expr.terms();
        if let Some(problem) = explain::mistake(&terms, &fleet) {
            return Err(refuse(problem));
        }
        let chosen: Vec<_> = fleet.iter().filter(|host| self.matches(host)).map(|host| host.name.clone()).collect();
        if chosen.is_empty() {
            return Err(refuse(explain::no_match(&terms, &fleet)));
        }
        Ok(chosen)
    }

    /// Refuses a negated term that excludes no host. Access is often set up before the hosts are, so a label whose key no
    /// host has yet passes, as does anything in an empty fleet.
    pub fn check_negations<'a>(&self, fleet: impl Iterator<Item = Candidate<'a>>) -> Result<(), SyntaxError> {
        let fleet: Vec<Candidate<'a>> = fleet.collect();
        let can_be_judged = |term: &Term| match term {
            Term::Label { key, .. } => fleet.iter().any(|host| host.labels.contains_key(key)),
            _ => !fleet.is_empty(),
        };
        let mut terms = self.expr.terms();
        terms.retain(|(term, negated)| *negated && can_be_judged(term));
        let is_idle = |group: &Expr| {
            group.terms().iter().all(|(term, _)| can_be_judged(term)) && !fleet.iter().any(|host| group.matches(host))
        };
        let idle_group = || {
            let problem = "no host matches all of a negated group at once, so it would exclude nothing";
            self.expr.has_negated(&is_idle).then(|| problem.to_owned())
        };
        match explain::mistake(&terms, &fleet).or_else(idle_group) {
            Some(problem) => Err(SyntaxError::new(format!("--hosts {}: {problem}", quote(&self.text)))),
            None => Ok(()),
        }
    }

    /// Whether one host matches, with none of the checks of [`Target::select`].
    pub fn matches(&self, host: &Candidate<'_>) -> bool {
        self.expr.matches(host)
    }

    /// About what [`Target::matches`] costs, in a [`Meter`](crate::template::Meter)'s units.
    pub fn cost(&self) -> u64 {
        let of_term = |(term, _): &(&Term, bool)| match term {
            Term::All | Term::Names(_) => 2,
            Term::Range(range) => range.cost(),
            Term::Glob(pattern) | Term::Label { value: pattern, .. } | Term::Fact { value: pattern, .. } => {
                2 + pattern.len() as u64 / 16
            }
        };
        self.expr.terms().iter().map(of_term).sum()
    }

    /// The names, sorted and distinct, if the target is nothing but a union of plain names.
    pub fn plain_names(&self) -> Option<Vec<HostName>> {
        match &*self.expr {
            Expr::Term(Term::Names(names)) => Some(names.iter().cloned().collect()),
            _ => None,
        }
    }

    /// Whether the target reads a fact. Hosts report those themselves, so such a target must not decide access.
    pub fn uses_facts(&self) -> bool {
        self.expr.terms().iter().any(|(term, _)| matches!(term, Term::Fact { .. }))
    }
}

impl FromStr for Target {
    type Err = SyntaxError;

    fn from_str(text: &str) -> Result<Self, SyntaxError> {
        let text = text.trim();
        let expr = parse::parse(text).map_err(|problem| SyntaxError::invalid("target", text, problem))?;
        // Line breaks and tabs are allowed between terms, and should not reach a listing.
        Ok(Self { text: text.replace(|c: char| c.is_control(), " ").into(), expr: Arc::new(expr) })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}

impl Expr {
    fn matches(&self, host: &Candidate<'_>) -> bool {
        match self {
            Self::Term(term) => term.matches(host),
            Self::Not(inner) => !inner.matches(host),
            Self::And(parts) => parts.iter().all(|part| part.matches(host)),
            Self::Or(parts) => parts.iter().any(|part| part.matches(host)),
        }
    }

    /// Whether `test` holds for a part that an outermost `!` negates.
    fn has_negated(&self, test: &dyn Fn(&Expr) -> bool) -> bool {
        match self {
            Self::Term(_) => false,
            Self::Not(inner) => test(inner),
            Self::And(parts) | Self::Or(parts) => parts.iter().any(|part| part.has_negated(test)),
        }
    }

    /// Each term from left to right, and whether it is negated.
    fn terms(&self) -> Vec<(&Term, bool)> {
        let (mut terms, mut pending) = (Vec::new(), vec![(self, false)]);
        while let Some((expr, negated)) = pending.pop() {
            match expr {
                Self::Term(term) => terms.push((term, negated)),
                Self::Not(inner) => pending.push((inner, !negated)),
                Self::And(parts) | Self::Or(parts) => pending.extend(parts.iter().rev().map(|part| (part, negated))),
            }
        }
        terms
    }
}

impl Term {
    fn matches(&self, host: &Candidate<'_>) -> bool {
        match self {
            Self::All => true,
            Self::Names(names) => names.contains(host.name),
            Self::Range(range) => range.matches(host.name.as_str()),
            Self::Glob(pattern) => glob::matches(pattern, host.name.as_str()),
            Self::Label { key, value } => host.labels.get(key).is_some_and(|found| glob::matches(value, found)),
            Self::Fact { key, value } => {
                host.facts.get(key).is_some_and(|found| readings(found).any(|r| glob::matches_ignoring_case(value, r)))
            }
        }
    }
}

impl fmt::Display for Term {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::All => f.write_str("all"),
            Self::Names(names) => f.write_str(&names.iter().map(HostName::as_str).collect::<Vec<_>>().join(",")),
            Self::Range(range) => f.write_str(range.text()),
            Self::Glob(pattern) => f.write_str(pattern),
            Self::Label { key, value } => write!(f, "{key}={value}"),
            Self::Fact { key, value } => write!(f, "{FACT_PREFIX}{key}={value}"),
        }
    }
}

/// A fact such as `addresses` is a list of words, so it is tried word by word as well as whole.
fn readings(fact: &str) -> impl Iterator<Item = &str> {
    fact.split_whitespace().filter(move |word| word.len() < fact.len()).chain([fact])
}
