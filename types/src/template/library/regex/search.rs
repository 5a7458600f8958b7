//! Compiles and runs regular expressions, and charges for both before the time is spent.
//!
//! The matcher never backtracks, so one search takes at most the automaton's states times the bytes that it reads. But
//! a search may read far past its match, and one call may search for each of many matches. So each search is first made
//! with a lazy DFA, which can be stepped and charged byte by byte. The matcher, which finds the groups and cannot be
//! stopped, is then given only the bytes that the DFA needed.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use minijinja::{Error, Value};
use regex_automata::hybrid::dfa::{self, DFA};
use regex_automata::nfa::thompson::pikevm::{self, PikeVM};
use regex_automata::nfa::thompson::{self, BuildError};
use regex_automata::util::captures::Captures;
use regex_automata::util::syntax;
use regex_automata::{Anchored, Input, PatternID};

use crate::limits::{MAX_COMPILED_REGEX_BYTES, MAX_REGEX_BYTES, MAX_REGEX_GROUPS};
use crate::template::library::call::{BYTES_PER_WORK, Call, invalid};

/// How many compiled patterns a template keeps, so that a loop over many texts compiles its patterns once.
const KEPT: usize = 8;
const MAX_NESTING: u32 = 50;
const DFA_CACHE_BYTES: usize = 256 << 10;

/// The work of compiling any pattern, each byte of it, and in Unicode each escape such as `\w`.
const COMPILE_WORK: u64 = 300;
const WORK_PER_BYTE: u64 = 20;
const WORK_PER_UNICODE_ESCAPE: u64 = 300;
/// To ignore case in a class, the compiler may go through every character of Unicode.
const WORK_PER_FOLDED_CLASS: u64 = 200_000;
/// The states that are visited for one unit of work, and the bytes that are charged for at once.
const STATES_PER_WORK: u64 = 3;
const CHARGED_BYTES: usize = 8;

thread_local! {
    static COMPILED: RefCell<Vec<Rc<Regex>>> = RefCell::default();
}

pub struct Regex {
    key: Key,
    matcher: PikeVM,
    dfa: DFA,
    caches: RefCell<(pikevm::Cache, dfa::Cache)>,
    /// The most work that [`CHARGED_BYTES`] of a search can take.
    step_work: u64,
}

#[derive(PartialEq)]
struct Key {
    pattern: String,
    ignores_case: bool,
    is_multiline: bool,
    /// Unicode's classes are a hundred times as large as ASCII's, so they are used only where they can matter.
    is_unicode: bool,
}

pub struct Match<'t> {
    text: &'t str,
    captures: Captures,
}

/// Forgets the patterns of a template that has ended. What a template costs must not depend on those before it.
pub fn reset() {
    COMPILED.take();
}

impl Regex {
    /// Compiles a pattern, with the call's flags, for searches in `text`.
    pub fn new(call: &Call, pattern: &str, text: &str) -> Result<Rc<Regex>, Error> {
        if pattern.len() > MAX_REGEX_BYTES {
            return Err(invalid(format!("a regular expression is longer than the limit of {MAX_REGEX_BYTES} bytes")));
        }
        let names_unicode = ["\\p", "\\P", "\\u", "\\U", "\\x"].iter().any(|escape| pattern.contains(escape));
        let key = Key {
            pattern: pattern.to_owned(),
            ignores_case: call.flag_or("ignorecase", false),
            is_multiline: call.flag_or("multiline", false),
            is_unicode: !text.is_ascii() || !pattern.is_ascii() || names_unicode || has_flag(pattern, 'u'),
        };
        if let Some(known) = COMPILED.with_borrow(|all| all.iter().find(|known| known.key == key).cloned()) {
            return Ok(known);
        }
        let regex = Rc::new(Regex::compile(call, key)?);
        COMPILED.with_borrow_mut(|all| {
            all.truncate(KEPT - 1);
            all.insert(0, regex.clone());
        });
        Ok(regex)
    }

    fn compile(call: &Call, key: Key) -> Result<Regex, Error> {
        let count = |parts: &[&str]| parts.iter().map(|part| key.pattern.matches(part).count() as u64).sum::<u64>();
        call.charge(COMPILE_WORK + WORK_PER_BYTE * key.pattern.len() as u64)?;
        if key.is_unicode {
            let folds = key.ignores_case || has_flag(&key.pattern, 'i');
            let folded = if folds { count(&["[", "\\p", "\\P", "&&", "--", "~~"]) } else { 0 };
            call.charge(WORK_PER_UNICODE_ESCAPE * count(&["\\"]) + WORK_PER_FOLDED_CLASS * folded)?;
        }
        let syntax = syntax::Config::new()
            .case_insensitive(key.ignores_case)
            .multi_line(key.is_multiline)
            .unicode(key.is_unicode)
            .utf8(key.is_unicode)
            .nest_limit(MAX_NESTING);
        let config = thompson::Config::new().utf8(false).nfa_size_limit(Some(MAX_COMPILED_REGEX_BYTES));
        let nfa = thompson::Compiler::new().syntax(syntax).configure(config).build(&from_python(&key.pattern));
        let nfa = nfa.map_err(|error| explain(&error))?;
        let (states, groups) = (nfa.states().len() as u64, nfa.group_info().group_len(PatternID::ZERO) as u64);
        if groups > 1 + MAX_REGEX_GROUPS as u64 {
            return Err(invalid(format!("a regular expression has more than the limit of {MAX_REGEX_GROUPS} groups")));
        }
        // The matcher keeps the positions of every group for every state, and copies them at each step.
        call.charge(nfa.memory_usage() as u64 / 2 + 4 * states * groups)?;
        let step_work = CHARGED_BYTES as u64 * (states + states * groups / 8) / STATES_PER_WORK;
        let config =
            DFA::config().unicode_word_boundary(true).cache_capacity(DFA_CACHE_BYTES).skip_cache_capacity_check(true);
        let dfa =
            DFA::builder().configure(config).build_from_nfa(nfa.clone()).map_err(|error| invalid(error.to_string()))?;
        let matcher = PikeVM::new_from_nfa(nfa).map_err(|error| explain(&error))?;
        let caches = RefCell::new((matcher.create_cache(), dfa.create_cache()));
        Ok(Regex { key, matcher, dfa, caches, step_work })
    }

    /// The count of its groups, without the whole match.
    pub fn groups(&self) -> usize {
        self.matcher.get_nfa().group_info().group_len(PatternID::ZERO) - 1
    }

    /// The index of a group that is given by its number or its name.
    pub fn group_index(&self, name: &str) -> Option<usize> {
        let numbered = name.parse().ok().filter(|index| *index <= self.groups());
        numbered.or_else(|| self.matcher.get_nfa().group_info().to_index(PatternID::ZERO, name))
    }

    /// Visits up to `limit` matches that do not overlap.
    pub fn for_each(
        &self,
        call: &Call,
        text: &str,
        limit: usize,
        mut visit: impl FnMut(&Match) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut start = 0;
        for _ in 0..limit {
            let Some(found) = self.find(call, text, start, false)? else { break };
            visit(&found)?;
            start = found.range().end;
            if found.range().is_empty() {
                let Some(next) = text[start..].chars().next() else { break };
                start += next.len_utf8();
            }
        }
        Ok(())
    }

    pub fn find<'t>(
        &self,
        call: &Call,
        text: &'t str,
        mut start: usize,
        is_anchored: bool,
    ) -> Result<Option<Match<'t>>, Error> {
        let (matcher_cache, dfa_cache) = &mut *self.caches.borrow_mut();
        let anchored = if is_anchored { Anchored::Yes } else { Anchored::No };
        loop {
            let mut input = Input::new(text).range(start..).anchored(anchored);
            input.set_end(self.charge_search(call, dfa_cache, &input)?);
            let mut captures = self.matcher.create_captures();
            self.matcher.search(matcher_cache, &input, &mut captures);
            match captures.get_match() {
                None => return Ok(None),
                Some(found) if text.is_char_boundary(found.start()) => return Ok(Some(Match { text, captures })),
                // An empty match can fall between the bytes of one character.
                Some(found) => start = text.ceil_char_boundary(found.start()),
            }
        }
    }

    /// Charges for a search, and returns the position up to which it must read.
    fn charge_search(&self, call: &Call, cache: &mut dfa::Cache, input: &Input<'_>) -> Result<usize, Error> {
        call.charge(self.step_work / 2)?;
        let mut state = self.dfa.start_state_forward(cache, input).ok();
        for at in input.start()..input.end() {
            if (at - input.start()) % CHARGED_BYTES == CHARGED_BYTES / 2 {
                call.charge(self.step_work)?;
            }
            // The DFA gives up on `\b` next to a letter outside ASCII. All the rest is then charged for.
            state = state.filter(|state| !state.is_quit());
            state = state.and_then(|state| self.dfa.next_state(cache, state, input.haystack()[at]).ok());
            if state.is_some_and(|state| state.is_dead()) {
                return Ok(at);
            }
        }
        Ok(input.end())
    }
}

impl<'t> Match<'t> {
    pub fn range(&self) -> Range<usize> {
        self.captures.get_match().map_or(0..0, |found| found.range())
    }

    /// The text of a group, unless it took no part in the match.
    pub fn group(&self, index: usize) -> Option<&'t str> {
        self.text.get(self.captures.get_group(index)?.range())
    }

    /// A copy of a group's text. Groups can nest, so each copy is charged for.
    pub fn value(&self, call: &Call, index: usize) -> Result<Option<Value>, Error> {
        let text = self.group(index);
        call.charge(4 + (text.map_or(0, str::len) / BYTES_PER_WORK) as u64)?;
        Ok(text.map(Value::from))
    }
}

/// Whether a pattern may set a flag, as in `(?i)`.
fn has_flag(pattern: &str, flag: char) -> bool {
    pattern
        .split("(?")
        .skip(1)
        .any(|rest| rest.chars().take_while(|c| c.is_ascii_alphabetic() || *c == '-').any(|c| c == flag))
}

/// Rewrites what Python's syntax means differently from the matcher's.
fn from_python(pattern: &str) -> String {
    let (mut out, mut rest) = (String::new(), pattern);
    // Inside a class, the length that `out` had where its members began.
    let mut class = None;
    while let Some(first) = rest.chars().next() {
        rest = &rest[first.len_utf8()..];
        match first {
            '\\' => {
                let escaped = rest.chars().next();
                rest = &rest[escaped.map_or(0, char::len_utf8)..];
                match escaped {
                    Some('Z') => out.push_str("\\z"),
                    Some(sign @ ('<' | '>')) => out.push(sign),
                    _ => out.extend(['\\'].into_iter().chain(escaped)),
                }
                // The braces of `\p{Greek}` and `\x{e9}` are no repetition.
                if matches!(escaped, Some('p' | 'P' | 'x' | 'u')) && rest.starts_with('{') {
                    out.push('{');
                    rest = &rest[1..];
                }
            }
            // A playbook may write '\b' with one backslash, which a template reads as a backspace.
            '\u{8}' if class.is_none() => out.push_str("\\b"),
            '[' if class.is_none() => {
                out.push('[');
                class = Some(out.len() + usize::from(rest.starts_with('^')));
            }
            '[' if rest.starts_with(':')
                && rest.trim_start_matches(|c: char| c == ':' || c.is_ascii_lowercase()).starts_with(']') =>
            {
                let (name, after) = rest.split_once(']').unwrap_or_default();
                out.extend(["[", name, "]"]);
                rest = after;
            }
            '[' | '&' | '~' if class.is_some() => out.extend(['\\', first]),
            ']' if class.is_some_and(|start| out.len() > start) => {
                out.push(']');
                class = None;
            }
            '{' if class.is_none() => {
                let after = rest.trim_start_matches(|c: char| c.is_ascii_digit() || c == ',');
                let is_repetition = after.len() < rest.len() && after.starts_with('}');
                out.push_str(if !is_repetition {
                    "\\{"
                } else if rest.starts_with(',') {
                    "{0"
                } else {
                    "{"
                });
            }
            _ => out.push(first),
        }
    }
    out
}

fn explain(error: &BuildError) -> Error {
    if error.size_limit().is_some() {
        return invalid(format!(
            "a regular expression compiles to more than the limit of {MAX_COMPILED_REGEX_BYTES} bytes"
        ));
    }
    // The parser's message draws the pattern, and ends with the cause.
    let message = std::error::Error::source(error).map_or_else(|| error.to_string(), ToString::to_string);
    let cause = message.lines().last().unwrap_or_default().trim_start_matches("error: ");
    invalid(format!("the regular expression is not valid: {cause}"))
}
