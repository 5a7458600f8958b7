//! Expands templates. Each is expanded once, and what it inserts is never expanded again.
//!
//! Templates are the only user code that a controller runs, so none may panic, overflow the stack, hang or fill the
//! memory. A template is compiled in three passes: `nesting` bounds its tokens, `rewrite` makes its syntax tree safe to
//! compile, and `instrument` adds checks to its instructions. As it runs, `weight` bounds the values that it builds,
//! `probe` and `price` charge for the values that it traverses, and `usage` stops it at the limits. A panic in the
//! engine, minijinja, fails only that template.
//!
//! On top of the engine, `compare` and `truth` read text that spells a number or a boolean as one, `library` has the
//! filters, tests and methods that the engine lacks, and `trust` confines text from events, hosts and the
//! callers of runbooks.
//!
//! Three things are counted:
//!
//! - *Fuel* is the engine's count of instructions and of the data that they produce. Messages call it operations.
//! - *Work* is our count of the values that are traversed, which fuel leaves out.
//! - The [`Meter`] adds both to the cost of compiling and parsing, as an estimate of CPU time for the leader.

mod cache;
mod callees;
mod compare;
mod context;
mod engine;
mod error;
mod instrument;
mod json_text;
mod library;
mod marker;
mod meter;
mod namespace;
mod nesting;
mod position;
mod price;
mod probe;
mod program;
mod rewrite;
#[doc(hidden)]
pub mod substitute;
mod target;
mod trust;
mod truth;
mod usage;
mod variable;
mod weight;

use std::borrow::Cow;
use std::sync::Arc;

pub use self::cache::Parsed;
pub use self::context::Context;
use self::engine::{MAX_INDENT, TEXT_ENV, check_defined, environment, inserted_text};
pub use self::error::TemplateError;
use self::error::{explain, explain_panic, tag_at};
pub use self::meter::Meter;
use self::program::{CompileError, Program, SourceKind, Survey};
pub use self::trust::{Argument, CallerText, CommandLine, Exposure, Guard, Hazards, Role};
pub use self::variable::Variable;
use crate::admission::clipped;
use crate::contain;

/// Every name that a template may start from, somewhere.
pub const NAMES: [&str; 7] = ["inputs", "item", "event", "host", "run", "steps", "batch"];

/// Whether text holds `{{` or `{%`. A `{#` alone does not count, or the shell's `${#list}` would start a comment.
pub fn is_template(text: &str) -> bool {
    text.contains("{{") || text.contains("{%")
}

/// Checks a template's syntax and that it starts only from `allowed` names. Returns the paths that it reads.
pub fn check(source: &str, allowed: &[&str]) -> Result<Vec<String>, TemplateError> {
    Meter::default().check(source, allowed)
}

impl Meter {
    /// The same as [`check`], but counted, and with the compiled template kept for its next use.
    pub fn check(&self, source: &str, allowed: &[&str]) -> Result<Vec<String>, TemplateError> {
        if is_template(source) {
            check_names(&*compile(source, SourceKind::Text, self)?, allowed, self)
        } else {
            Ok(Vec::new())
        }
    }

    /// The same as [`Meter::check`], but for an expression.
    pub fn check_condition(&self, source: &str, allowed: &[&str]) -> Result<Vec<String>, TemplateError> {
        check_names(&*compile(strip_braces(source), SourceKind::Condition, self)?, allowed, self)
    }

    /// Refuses a method that does not exist, and such a filter or test whose name is passed as text. This is only for
    /// what is being added. A stored template may have one in a branch that is never taken.
    pub fn check_methods(&self, source: &str, is_expression: bool) -> Result<(), TemplateError> {
        let program = self.program(source, is_expression)?;
        match program.as_ref().and_then(|program| program.survey.callees.unknown_indirect.as_ref()) {
            Some(unknown) => Err(TemplateError::new(clipped(unknown, 200))),
            None => Ok(()),
        }
    }

    /// Whether a template uses a filter, test or method that the first release lacks.
    pub(crate) fn uses_library(&self, source: &str, is_expression: bool) -> bool {
        matches!(self.program(source, is_expression), Ok(Some(program)) if program.survey.callees.uses_library)
    }

    fn program(&self, source: &str, is_expression: bool) -> Result<Option<Arc<Program>>, TemplateError> {
        if is_expression {
            return compile(strip_braces(source), SourceKind::Condition, self).map(Some);
        }
        is_template(source).then(|| compile(source, SourceKind::Text, self)).transpose()
    }
}

/// Returns the first of [`NAMES`] that stands inside `{{ }}`. Callers use it on text that is never expanded, such as
/// shell text, where such a name shows that the author expected a template.
pub fn stray_name(text: &str) -> Option<&'static str> {
    text.split("{{").skip(1).filter_map(|rest| Some(rest.split_once("}}")?.0)).find_map(|inside| {
        let mut words = inside.split(|c: char| !c.is_alphanumeric() && !"._$\"'".contains(c));
        // The first release accepted `{{ batch }}` in such text, so that stays accepted.
        let names = || NAMES.into_iter().filter(|name| *name != "batch");
        words.find_map(|word| names().find(|name| word.split('.').next() == Some(name)))
    })
}

/// Whether a template has `name` as a whole word, and not as the field of something else.
pub fn mentions(source: &str, name: &str) -> bool {
    has_word(source, name, |before| before != '.')
}

/// Whether a template has `word` as a whole word, as a field or in quotes.
pub fn mentions_field(source: &str, word: &str) -> bool {
    has_word(source, word, |_| true)
}

fn has_word(source: &str, word: &str, may_follow: fn(char) -> bool) -> bool {
    let is_in_word = |c: char| c.is_alphanumeric() || c == '_';
    source.match_indices(word).any(|(at, _)| {
        source[..at].chars().next_back().is_none_or(|before| !is_in_word(before) && may_follow(before))
            && !source[at + word.len()..].starts_with(is_in_word)
    })
}

fn compile(source: &str, kind: SourceKind, meter: &Meter) -> Result<Arc<Program>, TemplateError> {
    compile_for(source, kind, &CallerText::default(), meter)
}

/// Only one kind of program depends on `caller`, and so is cached by that as well as by its source.
fn compile_for(
    source: &str,
    kind: SourceKind,
    caller: &CallerText,
    meter: &Meter,
) -> Result<Arc<Program>, TemplateError> {
    meter.check_allowance()?;
    let (key, caller) = match kind {
        SourceKind::GuardedForCaller => (Cow::Owned(caller.key(source)), caller),
        _ => (Cow::Borrowed(source), &CallerText::default()),
    };
    meter.charge_text(key.len());
    meter.cache().program(&key, kind, || match contain::catch(|| Program::compile(source, kind, caller, meter)) {
        Ok(Ok(program)) => Ok(Arc::new(program)),
        Ok(Err(CompileError::Engine(error))) => Err(explain(&error, source)),
        Ok(Err(CompileError::Limit(limit))) => {
            Err(TemplateError::new(format!("{limit}, in `{}`", clipped(source, 60))))
        }
        Err(panic) => Err(explain_panic(&panic, source, meter)),
    })
}

fn check_names(program: &Program, allowed: &[&str], meter: &Meter) -> Result<Vec<String>, TemplateError> {
    let Survey { paths, callees, sites: _ } = &program.survey;
    meter.charge(2 * paths.len() as u64);
    if let Some(unknown_callee) = &callees.unknown {
        return Err(TemplateError::new(clipped(unknown_callee, 200)));
    }
    for root in paths.iter().filter_map(|path| path.split('.').next()) {
        if !allowed.contains(&root) && !TEXT_ENV.globals().any(|(global, _)| global == root) {
            let why = if NAMES.contains(&root) { "has no value here" } else { "is undefined" };
            let root = clipped(root, 60);
            let allowed = allowed.join(", ");
            return Err(TemplateError::new(format!("`{root}` {why}; this text can use {allowed}")));
        }
    }
    Ok(paths.iter().cloned().collect())
}

/// Removes the `{{ }}` around an expression, if one pair encloses all of it.
fn strip_braces(source: &str) -> &str {
    let source = source.trim();
    source
        .strip_prefix("{{")
        .and_then(|rest| rest.strip_suffix("}}"))
        .filter(|inner| !inner.contains("{{"))
        .unwrap_or(source)
        .trim()
}

#[cfg(test)]
mod engine_tests;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod truth_tests;
