//! Reads a target's text, and refuses the commas that people write when they mean "and".

use std::collections::BTreeSet;

use super::range::{NameRange, find_outside_ranges};
use super::{Expr, MAX_TARGET_DEPTH, MAX_TARGET_TERMS, MAX_TARGET_TEXT, Term};
use crate::syntax::error::quote;
use crate::syntax::names::{FACT_PREFIX, MAX_HOST_NAME, flaw, key_flaw, value_flaw};

/// The characters that end a term.
pub(super) const OPERATORS: [char; 6] = ['!', '&', '|', ',', '(', ')'];

const FORM: &str = "write it like `all`, `web-1,web-2`, `role=db` or `web-*&env=prod&!web-3`";

/// The error is a clause for the caller's message.
pub(super) fn parse(text: &str) -> Result<Expr, String> {
    if text.is_empty() {
        return Err(format!("it is empty; {FORM}"));
    }
    if text.len() > MAX_TARGET_TEXT {
        return Err(format!("it is longer than {MAX_TARGET_TEXT} bytes; give those hosts a label and name that"));
    }
    let mut parser = Parser { text, at: 0 };
    let expr = parser.union(0)?;
    if !parser.rest().is_empty() {
        return Err(parser.expected("`&`, `|` or `,`"));
    }
    if expr.terms().len() > MAX_TARGET_TERMS {
        return Err(format!("it has more than {MAX_TARGET_TERMS} terms; give those hosts a label and name that"));
    }
    Ok(expr)
}

struct Parser<'a> {
    text: &'a str,
    at: usize,
}

/// One side of a `|` or `,`.
struct Alternative<'a> {
    text: &'a str,
    expr: Expr,
}

impl<'a> Parser<'a> {
    fn union(&mut self, depth: usize) -> Result<Expr, String> {
        let mut parts = Vec::new();
        loop {
            let mut listed = vec![self.intersection(depth)?];
            while self.eat(',') {
                listed.push(self.intersection(depth)?);
            }
            if listed.len() > 1 {
                check_negations(&listed)?;
                check_keys(&listed)?;
            }
            parts.extend(listed.into_iter().map(|alternative| alternative.expr));
            if !self.eat('|') {
                return Ok(any_of(parts));
            }
        }
    }

    fn intersection(&mut self, depth: usize) -> Result<Alternative<'a>, String> {
        let start = self.at;
        let mut parts = vec![self.operand(depth)?];
        while self.eat('&') {
            parts.push(self.operand(depth)?);
        }
        Ok(Alternative { text: self.text[start..self.at].trim(), expr: all_of(parts) })
    }

    fn operand(&mut self, depth: usize) -> Result<Expr, String> {
        if depth > MAX_TARGET_DEPTH {
            return Err(format!("it nests `(` and `!` more than {MAX_TARGET_DEPTH} deep"));
        }
        if self.eat('!') {
            return Ok(Expr::Not(Box::new(self.operand(depth + 1)?)));
        }
        if self.eat('(') {
            let inner = self.union(depth + 1)?;
            return if self.eat(')') { Ok(inner) } else { Err(self.expected("`)`")) };
        }
        let (word, after) = split_term(self.rest());
        if word.is_empty() {
            return Err(self.expected("a name, label or fact"));
        }
        if let Some(value) = after.strip_prefix("!=") {
            let spelling = format!("!{}={}", word.trim(), split_term(value).0.trim());
            return Err(format!("there is no `!=`; write {}", quote(&spelling)));
        }
        self.at += word.len();
        read_term(word.trim()).map(Expr::Term)
    }

    /// Skips spaces, and then `sign` if it is next.
    fn eat(&mut self, sign: char) -> bool {
        self.at = self.text.len() - self.rest().trim_start().len();
        let found = self.rest().starts_with(sign);
        self.at += usize::from(found);
        found
    }

    fn rest(&self) -> &'a str {
        &self.text[self.at..]
    }

    fn expected(&self, what: &str) -> String {
        match self.rest() {
            "" => format!("expected {what} at the end; {FORM}"),
            rest => {
                let place = self.text[..self.at].chars().count() + 1;
                format!("expected {what} at character {place}, before {}; {FORM}", quote(rest))
            }
        }
    }
}

pub(super) fn split_term(text: &str) -> (&str, &str) {
    text.split_at(find_outside_ranges(text, &OPERATORS).unwrap_or(text.len()))
}

fn read_term(word: &str) -> Result<Term, String> {
    let refuse = |problem: String| format!("in {}, {problem}; {FORM}", quote(word));
    if word.starts_with('@') {
        return Err(format!("{} is a file, which only the command line can read; list its names instead", quote(word)));
    }
    let pair = word.split_once('=').map(|(key, value)| (key.trim().to_ascii_lowercase(), value.trim().to_owned()));
    if pair.is_none() && word.contains('[') {
        return NameRange::parse(word).map(Term::Range).map_err(|problem| format!("in {}, {problem}", quote(word)));
    }
    let runs_on = match &pair {
        Some((key, value)) => key.contains(' ') || (value.contains(' ') && value.contains('=')),
        None => word.contains(char::is_whitespace),
    };
    if runs_on {
        let join = |sign| quote(&word.split_whitespace().collect::<Vec<_>>().join(sign));
        return Err(format!("a space does not join terms; write {} for either, or {} for both", join("|"), join("&")));
    }
    if let Some((key, value)) = pair {
        let fact = key.strip_prefix(FACT_PREFIX).map(str::to_owned);
        if let Some(problem) = key_flaw(fact.as_ref().unwrap_or(&key)).or_else(|| value_flaw(&value, "=")) {
            return Err(refuse(problem));
        }
        return Ok(match fact {
            Some(key) => Term::Fact { key, value },
            None => Term::Label { key, value },
        });
    }
    if word.eq_ignore_ascii_case("all") {
        return Ok(Term::All);
    }
    if let Some(problem) = flaw(word, "-_.*?", MAX_HOST_NAME) {
        return Err(refuse(format!(
            "a name is letters, digits and `-_.`, with `*` and `?` as wildcards, but {problem}"
        )));
    }
    if word.contains(['*', '?']) {
        return Ok(Term::Glob(word.to_ascii_lowercase()));
    }
    let name = word.parse().map_err(|error| format!("{error}"))?;
    Ok(Term::Names(BTreeSet::from([name])))
}

/// `role=web,!web-3` reads like an exception, but means every host other than web-3, and web-3 too if it has the role.
fn check_negations(listed: &[Alternative<'_>]) -> Result<(), String> {
    let (negations, others): (Vec<_>, Vec<_>) = listed.iter().partition(|part| only_negates(&part.expr));
    let Some(first) = negations.first() else { return Ok(()) };
    let mut spelling: Vec<String> = negations.iter().map(|part| part.text.to_owned()).collect();
    match others.iter().map(|part| part.text).collect::<Vec<_>>().as_slice() {
        [] => {}
        [only] => spelling.insert(0, (*only).to_owned()),
        several => spelling.insert(0, format!("({})", several.join(","))),
    }
    Err(format!(
        "a comma means \"or\", so {} would add every other host; write {} to leave hosts out, or use `|` if you mean \"or\"",
        quote(first.text),
        quote(&spelling.join("&"))
    ))
}

fn only_negates(expr: &Expr) -> bool {
    match expr {
        Expr::Not(_) => true,
        Expr::And(parts) => parts.iter().all(only_negates),
        Expr::Term(_) | Expr::Or(_) => false,
    }
}

/// In Kubernetes `role=web,env=prod` means both; here it would mean either.
fn check_keys(listed: &[Alternative<'_>]) -> Result<(), String> {
    let keyed = listed.iter().map(|part| (part.text, keys(&part.expr))).filter(|(_, keys)| !keys.is_empty());
    let keyed: Vec<_> = keyed.collect();
    let Some(pair) = keyed.windows(2).find(|pair| pair[0].1.is_disjoint(&pair[1].1)) else { return Ok(()) };
    let join = |sign| quote(&format!("{}{sign}{}", pair[0].0, pair[1].0));
    Err(format!(
        "a comma between different keys is ambiguous; write {} for both, or {} for either",
        join('&'),
        join('|')
    ))
}

/// The keys that an expression asks for, each with whether it is a fact's.
fn keys(expr: &Expr) -> BTreeSet<(&str, bool)> {
    let asked = expr.terms().into_iter().filter_map(|term| match term {
        (Term::Label { key, .. }, false) => Some((key.as_str(), false)),
        (Term::Fact { key, .. }, false) => Some((key.as_str(), true)),
        _ => None,
    });
    asked.collect()
}

/// Joins alternatives, gathering their plain names in one set.
fn any_of(parts: Vec<Expr>) -> Expr {
    let (mut names, mut others) = (BTreeSet::new(), Vec::new());
    for part in parts {
        match part {
            Expr::Term(Term::Names(more)) => names.extend(more),
            other => others.push(other),
        }
    }
    others.extend((!names.is_empty()).then_some(Expr::Term(Term::Names(names))));
    if others.len() == 1 { others.remove(0) } else { Expr::Or(others) }
}

/// Joins conditions. `!a&!b` becomes `!(a|b)`, so that a long list of exceptions is one set too.
fn all_of(parts: Vec<Expr>) -> Expr {
    let (mut excluded, mut others) = (Vec::new(), Vec::new());
    for part in parts {
        match part {
            Expr::Not(inner) => excluded.push(*inner),
            other => others.push(other),
        }
    }
    others.extend((!excluded.is_empty()).then(|| Expr::Not(Box::new(any_of(excluded)))));
    if others.len() == 1 { others.remove(0) } else { Expr::And(others) }
}
