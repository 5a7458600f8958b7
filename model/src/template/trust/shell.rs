//! Tells whether a value that stands in shell text would be read as anything but data.
//!
//! That depends on the place: `a b` is harmless between quotes, and `'$(id)'` is not between double quotes. So this
//! follows the quoting of a POSIX shell. Where it cannot be sure of the place, it accepts only a *plain* value, which
//! has no character that means anything to a shell.

use std::collections::VecDeque;
use std::ops::Range;

use super::command::{Argument, CommandLine, Role, base_name, is_assignment, is_shell};
use super::reread::Reader;

/// With one of these, or a shell, in the text, a quoted value may be read a second time, without its quotes. Only an
/// argument of a program that is known to run none does not count.
const EVALUATORS: [&str; 11] =
    ["declare", "eval", "flock", "let", "runuser", "source", "ssh", "su", "trap", "typeset", "watch"];
/// Within `[[ ]]`, these evaluate their operands.
const EVALUATING_TESTS: [&str; 7] = ["-eq", "-ge", "-gt", "-le", "-lt", "-ne", "-v"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ShellText {
    Script,
    /// A script for a shell with other rules of quoting.
    Foreign,
}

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

/// A construct that has been opened and not yet closed.
enum Frame {
    Single,
    Double,
    /// `(` or `$(`, with the command that it interrupts.
    Group(Box<Command>),
    Backticks,
    /// `${`.
    Parameter,
    /// One of the brackets of `((`, or one inside those.
    Arithmetic,
    Comment,
}

struct HereDocument {
    delimiter: String,
    expands: bool,
}

/// The lines of a here-document.
struct Body {
    lines: Range<usize>,
    /// The end of the line that closes it.
    end: usize,
    expands: bool,
    has_substitution: bool,
}

/// The simple command that is being read.
#[derive(Default)]
struct Command {
    line: CommandLine,
    reader: Reader,
    /// The current word so far, without its quotes.
    word: String,
    /// The current word has quotes, and so is a word even if it is empty.
    has_quotes: bool,
    /// The current word follows `<` or `>`, and so is none of the command's own.
    is_redirected: bool,
}

#[derive(Default)]
struct Lexer<'t> {
    text: &'t str,
    at: usize,
    frames: Vec<Frame>,
    command: Command,
    /// Here-documents whose lines begin after the next line break.
    announced: Vec<HereDocument>,
    bodies: VecDeque<Body>,
    has_evaluator: bool,
    /// It has met something else that may read a value again. That counts only for a caller's text.
    has_rereader: bool,
    /// It is between `[[` and `]]`, where `&&` starts no command.
    is_in_test: bool,
    /// If given, each command is asked, to this depth, whether it reads the standard input as code.
    stdin_depth: Option<usize>,
    stdin_reader: Option<ShellText>,
    /// It has met something that shells read differently, or that it does not follow.
    is_lost: bool,
}

/// The kind of shell that a script starts with no script of its own, if any.
pub fn stdin_reader(text: &str, depth: usize) -> Option<ShellText> {
    let mut lexer = Lexer { text, stdin_depth: Some(depth), ..Default::default() };
    lexer.advance_to(text.len());
    lexer.end_command();
    lexer.stdin_reader
}

/// Whether a script may read a caller's value again, wherever that stands in it.
pub fn may_reread(text: &str) -> bool {
    Lexer { text, ..Default::default() }.finish()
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
    /// Reads the rest of the text. Returns whether a caller's value in it may be read again.
    fn finish(&mut self) -> bool {
        self.advance_to(self.text.len());
        self.end_command();
        self.has_evaluator || self.has_rereader
    }

    /// Whether a value that stands here may be read again, whatever the rest of the script does.
    fn may_reread_here(&self) -> bool {
        let Command { reader, word, is_redirected, .. } = &self.command;
        // The words between backticks are not followed, so any of them may be `eval`.
        self.is_lost
            || matches!(self.frames.last(), Some(Frame::Backticks))
            || (!is_redirected && reader.takes_name(word))
    }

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

    /// Reads at least up to `end`, and further if a token or a here-document goes on.
    fn advance_to(&mut self, end: usize) {
        while self.at < end {
            let Some(next) = self.take() else { return };
            match (self.frames.last(), next) {
                (Some(Frame::Single), '\'')
                | (Some(Frame::Double), '"')
                | (Some(Frame::Backticks), '`')
                | (Some(Frame::Parameter), '}')
                | (Some(Frame::Arithmetic), ')') => _ = self.frames.pop(),
                (Some(Frame::Single), _) => self.command.word.push(next),
                (Some(Frame::Comment), '\n') => {
                    self.frames.pop();
                    self.end_line();
                }
                (Some(Frame::Comment), _) => {}
                (_, '\\') => {
                    let escaped = self.take().filter(|escaped| *escaped != '\n');
                    self.command.word.extend(escaped);
                }
                (Some(Frame::Backticks), _) => {}
                (_, '`') => self.open_within_word(Frame::Backticks),
                (_, '$') => self.dollar(),
                (Some(Frame::Double), _) => self.command.word.push(next),
                (Some(Frame::Arithmetic), '(') => self.frames.push(Frame::Arithmetic),
                (Some(Frame::Parameter | Frame::Arithmetic), _) => self.is_lost |= matches!(next, '\'' | '"'),
                (None | Some(Frame::Group(_)), _) => self.bare(next),
            }
        }
    }

    /// Reads a character that is within no quotes.
    fn bare(&mut self, next: char) {
        let previous = self.text[..self.at - next.len_utf8()].chars().next_back();
        match next {
            '\'' | '"' => {
                self.command.has_quotes = true;
                self.frames.push(if next == '"' { Frame::Double } else { Frame::Single });
            }
            '#' if self.command.word.is_empty() && !self.command.has_quotes => self.frames.push(Frame::Comment),
            '\n' => self.end_line(),
            '&' | '|' if matches!(previous, Some('<' | '>')) => {}
            ';' | '&' | '|' => self.end_command(),
            // The items of an array are read as the arguments of a command that does nothing.
            '(' if is_assignment(&self.command.word) && self.command.word.ends_with('=') => {
                self.open_bracket();
                self.command.line.push(":");
            }
            '(' => {
                self.end_word();
                self.open_bracket();
            }
            ')' => {
                self.end_command();
                // Without a group to close, it ends a pattern of `case`.
                if let Some(Frame::Group(outer)) = self.frames.pop()
                    && !outer.word.is_empty()
                {
                    self.command = *outer;
                }
            }
            '<' | '>' if self.skip("(") => {
                self.command.word.push('$');
                self.open_bracket();
            }
            '<' | '>' => {
                // Digits right before it are a file descriptor.
                if self.command.word.bytes().all(|byte| byte.is_ascii_digit()) {
                    self.command.word.clear();
                }
                self.end_word();
                if next == '<' && !self.skip("<<") && self.skip("<") {
                    self.announce_here_document();
                } else {
                    self.command.is_redirected = true;
                }
            }
            ' ' | '\t' => self.end_word(),
            // In `a[i]=1`, and among the items of an array, it opens a subscript, which is arithmetic.
            '[' if !self.is_in_test => {
                let Command { line, reader, word, .. } = &mut self.command;
                self.has_rereader |= match line.role(word) {
                    Role::Program => !matches!(word.as_str(), "" | "["),
                    _ => !reader.has_program(),
                };
                word.push(next);
            }
            _ => self.command.word.push(next),
        }
    }

    fn dollar(&mut self) {
        self.command.word.push('$');
        // `$$` is whole, so a bracket after it opens nothing.
        if self.skip("$") {
            return;
        }
        if self.skip("(") {
            self.open_bracket();
        } else if self.skip("{") {
            self.frames.push(Frame::Parameter);
        } else {
            let is_in_quotes = matches!(self.frames.last(), Some(Frame::Double));
            let rest = &self.text[self.at..];
            self.is_lost |= rest.starts_with('[') || (rest.starts_with('\'') && !is_in_quotes);
        }
    }

    fn open_bracket(&mut self) {
        if self.skip("(") {
            // Arithmetic evaluates the value of each variable that it names.
            self.has_rereader = true;
            self.frames.extend([Frame::Arithmetic, Frame::Arithmetic]);
        } else {
            self.frames.push(Frame::Group(Box::new(std::mem::take(&mut self.command))));
        }
    }

    fn open_within_word(&mut self, frame: Frame) {
        self.command.word.push('$');
        self.frames.push(frame);
    }

    fn announce_here_document(&mut self) {
        self.skip("-");
        let rest = self.text[self.at..].trim_start_matches([' ', '\t']);
        let word = rest.split([' ', '\t', '\n', ';', '&', '|', '<', '>', '(', ')']).next().unwrap_or_default();
        self.at = self.text.len() - rest.len() + word.len();
        let delimiter = word.replace(['\'', '"', '\\'], "");
        // A delimiter with a space between its quotes has been cut short.
        self.is_lost |= word.matches(['\'', '"']).count() % 2 == 1;
        self.announced.push(HereDocument { expands: delimiter == word, delimiter });
    }

    fn end_line(&mut self) {
        self.end_command();
        for HereDocument { delimiter, expands } in std::mem::take(&mut self.announced) {
            let (start, mut closing) = (self.at, self.text.len());
            for line in self.text[start..].split_inclusive('\n') {
                self.at += line.len();
                if line.trim_start_matches('\t').trim_end_matches('\n') == delimiter {
                    // Only `<<-` allows the tabs, so the document may go on.
                    self.is_lost |= line.starts_with('\t');
                    closing = self.at - line.len();
                    break;
                }
            }
            let lines = &self.text[start..closing];
            let has_substitution = self.is_lost || ["$(", "${", "`"].iter().any(|opening| lines.contains(opening));
            self.bodies.push_back(Body { lines: start..closing, end: self.at, expands, has_substitution });
        }
    }

    fn end_command(&mut self) {
        self.end_word();
        let line = std::mem::take(&mut self.command).line;
        self.has_rereader |= line.stdin_reader(0).is_some();
        if self.stdin_reader != Some(ShellText::Foreign) {
            self.stdin_reader = self.stdin_depth.and_then(|depth| line.stdin_reader(depth)).or(self.stdin_reader);
        }
    }

    fn end_word(&mut self) {
        let word = std::mem::take(&mut self.command.word);
        let is_word = std::mem::take(&mut self.command.has_quotes) || !word.is_empty();
        if !is_word || std::mem::take(&mut self.command.is_redirected) {
            return;
        }
        let may_run = !self.command.line.is_inert();
        self.has_evaluator |= may_run && (EVALUATORS.contains(&base_name(&word)) || is_shell(&word).is_some());
        let is_program = self.command.line.role(&word) == Role::Program;
        // Within `[[ ]]`, the word after `&&` is no program.
        self.has_rereader |= self.command.reader.push(&word, is_program && !self.is_in_test);
        let opens_test = word == "[[" && is_program;
        self.is_in_test = opens_test || (self.is_in_test && word != "]]");
        self.has_evaluator |= self.is_in_test && EVALUATING_TESTS.contains(&&*word);
        // Inside brackets, the `)` after a pattern of `case` would be taken for their end.
        self.is_lost |= word == "case" && !self.frames.is_empty();
        self.command.line.push(&word);
    }

    fn take(&mut self) -> Option<char> {
        let next = self.text[self.at..].chars().next()?;
        self.at += next.len_utf8();
        Some(next)
    }

    fn skip(&mut self, token: &str) -> bool {
        let is_next = self.text[self.at..].starts_with(token);
        self.at += if is_next { token.len() } else { 0 };
        is_next
    }
}

/// A `~` is expanded only at the start of a word or of a path, so a version such as `1.0~rc1` is plain.
fn is_plain(value: &str) -> bool {
    let is_ordinary = |c: char| c.is_ascii_alphanumeric() || "_-.,:/@+=%~".contains(c) || !c.is_ascii();
    value.chars().all(is_ordinary) && !value.starts_with('~') && !value.contains("=~") && !value.contains(":~")
}
