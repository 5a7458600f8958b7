//! Tells whether a value that stands in shell text would be read as anything but data.
//!
//! That depends on the place: `a b` is harmless between quotes, and `'$(id)'` is not between double quotes. So this
//! follows the quoting of a POSIX shell. Where it cannot be sure of the place, it accepts only a *plain* value, which
//! has no character that means anything to a shell.

use std::ops::Range;

use super::{Body, Command, Frame, Lexer, ShellText};
use crate::template::trust::command::{Argument, Role};
use crate::template::trust::programs::is_assignment;

#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Data,
    /// It is data only because of the quotes around it.
    DataIfReadOnce,
    Code,
    Option,
}

/// An untrusted value that stands in shell text.
pub struct Word {
    pub range: Range<usize>,
    /// `quote` made it.
    pub is_quoted: bool,
    /// It comes from a runbook's caller, and so may neither be an option nor name a program, even when it is quoted.
    pub is_from_caller: bool,
}

/// A value that would be read as more than data, by its index.
pub enum Finding {
    Code(usize),
    Option(usize),
    /// It is a caller's, and is data only if it is read once, which the script does not ensure.
    Reread(usize),
}

/// Finds a value that would be more than data. They must be in order.
pub fn find_code(text: &str, kind: ShellText, values: impl Iterator<Item = Word>) -> Option<Finding> {
    let mut lexer = Lexer { text, ..Default::default() };
    // For `su`, the script may share a word with its option.
    lexer.skip("--command=");
    let (mut relies_on_quotes, mut first_of_caller) = (None, None);
    for (index, value) in values.enumerate().filter(|(_, value)| !value.range.is_empty()) {
        lexer.advance_to(value.range.start);
        // In these shells, single quotes do not protect every character.
        let is_exposed = kind == ShellText::Foreign && text[value.range.clone()].contains(['\\', '\n', '!']);
        let written = &text[value.range.clone()];
        let needs_quotes =
            value.is_from_caller && !is_plain(if value.is_quoted { written.trim_matches('\'') } else { written });
        first_of_caller = first_of_caller.or(needs_quotes.then_some(index));
        lexer.has_rereader |= needs_quotes && lexer.may_reread_here();
        match lexer.judge(Word { is_quoted: value.is_quoted && !is_exposed, ..value }) {
            Verdict::Data => {}
            Verdict::DataIfReadOnce => relies_on_quotes = relies_on_quotes.or(Some(index)),
            Verdict::Code => return Some(Finding::Code(index)),
            Verdict::Option => return Some(Finding::Option(index)),
        }
    }
    let may_reread = lexer.finish();
    let code = relies_on_quotes.filter(|_| lexer.has_evaluator || kind == ShellText::Foreign).map(Finding::Code);
    first_of_caller.filter(|_| may_reread).map(Finding::Reread).or(code)
}

impl Lexer<'_> {
    fn judge(&mut self, Word { range, is_quoted, is_from_caller }: Word) -> Verdict {
        let (value, before) = (&self.text[range.clone()], &self.text[..range.start]);
        let unless = |special: &[char]| match value {
            _ if is_plain(value) => Verdict::Data,
            _ if special.is_empty() || value.contains(special) => Verdict::Code,
            _ => Verdict::DataIfReadOnce,
        };
        let only_plain = || unless(&[]);

        while self.bodies.front().is_some_and(|body| body.end <= range.start) {
            self.bodies.pop_front();
        }
        if let Some(body) = self.bodies.front().filter(|body| body.lines.start <= range.start) {
            return match body {
                _ if range.end > body.lines.end => Verdict::Code,
                Body { expands: false, .. } => unless(&['\0']),
                _ if before.ends_with('$') => Verdict::Code,
                Body { has_substitution: true, .. } => only_plain(),
                _ => unless(&['$', '`', '\\']),
            };
        }
        let frame = self.frames.last();
        if before.ends_with('$') && !matches!(frame, Some(Frame::Single | Frame::Comment)) {
            return Verdict::Code;
        }
        // The value's first character belongs to something that began before it, such as a backslash.
        if self.at > range.start {
            return only_plain();
        }
        let is_bare = matches!(frame, None | Some(Frame::Group(_)));
        let is_in_word = is_bare || matches!(frame, Some(Frame::Single | Frame::Double));
        let Command { line, word, is_redirected, .. } = &self.command;
        let takes_over = match line.role(word) {
            _ if !is_in_word || *is_redirected => false,
            _ if self.is_in_test && matches!(self.frames[..], [] | [Frame::Single | Frame::Double]) => false,
            Role::Program => !is_assignment(word) && (word.is_empty() || value.contains("..")),
            Role::Script(_) | Role::Remote(0) => word.is_empty(),
            Role::Destination => word.is_empty() && value.starts_with('-'),
            Role::Remote(_) | Role::Argument => false,
        };
        if takes_over && (is_from_caller || !(is_quoted && (is_bare || self.is_lost))) {
            return Verdict::Code;
        }
        let unquoted = if is_quoted { value.trim_start_matches('\'') } else { value };
        if let Some(verdict) = is_from_caller.then(|| self.judge_callers(unquoted, before, is_in_word)).flatten() {
            return verdict;
        } else if is_quoted && (is_bare || self.is_lost) {
            return Verdict::Data;
        }
        match frame {
            _ if self.is_lost => only_plain(),
            Some(Frame::Single) => unless(&['\'']),
            Some(Frame::Double) => unless(&['"', '$', '`', '\\']),
            Some(Frame::Comment) => unless(&['\n']),
            Some(Frame::Backticks) if is_quoted && !value.contains(['`', '\\']) => Verdict::Data,
            None | Some(Frame::Group(_) | Frame::Backticks | Frame::Parameter | Frame::Arithmetic) => only_plain(),
        }
    }

    /// What a caller's value would be that no quotes prevent.
    fn judge_callers(&self, value: &str, before: &str, is_in_word: bool) -> Option<Verdict> {
        let Command { line, word, is_redirected, .. } = &self.command;
        // The words between backticks are not followed, and nothing is known after something that is not understood.
        if self.is_lost || matches!(self.frames.last(), Some(Frame::Backticks)) {
            let starts_word = before.trim_end_matches(['\'', '"']).ends_with(char::is_whitespace);
            return (starts_word && value.starts_with('-')).then_some(Verdict::Option);
        } else if !is_in_word || self.is_in_test {
            return None;
        } else if *is_redirected {
            return (word.is_empty() && value.starts_with('/')).then_some(Verdict::Code);
        }
        match (line.role(word), line.argument(word)) {
            (Role::Argument, Argument::SshOption) => Some(Verdict::Code),
            _ if !word.is_empty() => None,
            (Role::Argument, Argument::ScriptPath) => Some(Verdict::Code),
            (_, Argument::Operand) => None,
            _ => value.starts_with('-').then_some(Verdict::Option),
        }
    }
}

/// A `~` is expanded only at the start of a word or of a path, so a version such as `1.0~rc1` is plain.
pub fn is_plain(value: &str) -> bool {
    let is_ordinary = |c: char| c.is_ascii_alphanumeric() || "_-.,:/@+=%~".contains(c) || !c.is_ascii();
    value.chars().all(is_ordinary) && !value.starts_with('~') && !value.contains("=~") && !value.contains(":~")
}
