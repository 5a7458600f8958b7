//! Follows the quoting and the commands of a POSIX shell's script, so that `values` knows the place of each value.

mod values;

use std::collections::VecDeque;
use std::ops::Range;

pub use self::values::{Finding, Word, find_code, is_plain};
use super::command::{CommandLine, Role};
use super::programs::{base_name, is_assignment, is_shell};
use super::reread::Reader;

/// With one of these, or a shell, in the text, a quoted value may be read a second time, without its quotes. Only an
/// argument of a program that is known to run none does not count.
const EVALUATORS: [&str; 11] =
    ["declare", "eval", "flock", "let", "runuser", "source", "ssh", "su", "trap", "typeset", "watch"];
/// Within `[[ ]]`, these evaluate their operands.
const EVALUATING_TESTS: [&str; 7] = ["-eq", "-ge", "-gt", "-le", "-lt", "-ne", "-v"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ShellText {
    Script,
    /// A script for a shell with other rules of quoting.
    Foreign,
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
