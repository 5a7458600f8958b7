//! Filters that shape text.

use minijinja::{Error, Value};

use super::call::{Buffer, Call, Function, Outcome, function, invalid};
use super::methods::{self, Alignment};
use crate::template::inserted_text;
use crate::template::trust::trace::note_quoted;

pub const FILTERS: &[Function] = &[
    function("center", "width", |call| methods::pad(call, Alignment::Centre, call.count_or("width", 80)?)),
    function("comment", "style * newline beginning prefix prefix_count decoration postfix postfix_count end", comment),
    function("quote", "", |call| quote(call).map(note_quoted)),
    function("truncate", "length killwords end leeway", truncate),
    function("wordcount", "", |call| {
        let text = call.input()?;
        Ok(text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty()).count().into())
    }),
    function("wordwrap", "width break_long_words wrapstring break_on_hyphens", wordwrap),
];

/// Makes one word for a POSIX shell.
fn quote(call: &Call) -> Outcome {
    let text = if call.value.is_none() { String::new() } else { inserted_text(call.value)? };
    if !text.is_empty() && text.bytes().all(|c| c.is_ascii_alphanumeric() || b"_@%+=:,./-".contains(&c)) {
        return Ok(text.into());
    }
    let mut word = Buffer::default();
    for (index, part) in text.split('\'').enumerate() {
        word.push(if index == 0 { "'" } else { r#"'"'"'"# })?;
        word.push(part)?;
    }
    word.push("'")?;
    word.finish()
}

fn comment(call: &Call) -> Outcome {
    let (beginning, decoration, end) = match &*call.text_or("style", "plain")? {
        "plain" => ("", "# ", ""),
        "erlang" => ("", "% ", ""),
        "c" => ("", "// ", ""),
        "cblock" => ("/*", " * ", " */"),
        "xml" => ("<!--", " - ", "-->"),
        _ => return Err(invalid("the style of a comment is plain, c, cblock, erlang or xml")),
    };
    let (newline, decoration) = (call.text_or("newline", "\n")?, call.text_or("decoration", decoration)?);
    let (beginning, end) = (call.text_or("beginning", beginning)?, call.text_or("end", end)?);
    let bare = decoration.trim_end();
    let (prefix, postfix) = (call.text_or("prefix", bare)?, call.text_or("postfix", bare)?);
    if newline.is_empty() {
        return Err(invalid("`newline` is empty"));
    }

    let mut out = Buffer::default();
    if !beginning.is_empty() {
        out.push(&format!("{beginning}{newline}"))?;
    }
    if !prefix.is_empty() {
        let line = if prefix == newline { newline.to_string() } else { format!("{prefix}{newline}") };
        out.repeat(&line, call.count_or("prefix_count", 1)?)?;
    }
    let text = call.input()?;
    let mut lines = text.split(&*newline).peekable();
    while let Some(line) = lines.next() {
        let is_last = lines.peek().is_none();
        out.push(if line.is_empty() && !is_last { bare } else { &decoration })?;
        out.push(line)?;
        out.push(if is_last { "" } else { &newline })?;
    }
    out.repeat(&format!("{newline}{postfix}"), call.count_or("postfix_count", 1)?)?;
    if !end.is_empty() {
        out.push(&format!("{newline}{end}"))?;
    }
    out.finish()
}

fn truncate(call: &Call) -> Outcome {
    let (text, end, length) = (call.input()?, call.text_or("end", "...")?, call.count_or("length", 255)?);
    let kept =
        length.checked_sub(end.chars().count()).ok_or_else(|| invalid("the length is less than that of `end`"))?;
    if text.chars().count() <= length.saturating_add(call.count_or("leeway", 5)?) {
        return Ok(Value::from(&*text));
    }
    let start = &text[..methods::byte_index(&text, kept)];
    let whole_words = start.rsplit_once(' ').map(|(words, _)| words).filter(|_| !call.flag_or("killwords", false));
    Ok(format!("{}{end}", whole_words.unwrap_or(start)).into())
}

fn wordwrap(call: &Call) -> Outcome {
    let (text, separator) = (call.input()?, call.text_or("wrapstring", "\n")?);
    let mut wrapper = Wrapper {
        out: Buffer::default(),
        separator: &separator,
        width: call.count_or("width", 79)?,
        breaks_words: call.flag_or("break_long_words", true),
        breaks_at_hyphens: call.flag_or("break_on_hyphens", true),
    };
    if wrapper.width == 0 {
        return Err(invalid("the width must be at least 1"));
    }
    // At the least width, each letter is a line.
    call.charge(text.len() as u64)?;
    for (index, paragraph) in methods::lines(&text, false).enumerate() {
        wrapper.out.push(if index == 0 { "" } else { &separator })?;
        wrapper.wrap(&Vec::from_iter(paragraph.chars()))?;
    }
    wrapper.out.finish()
}

struct Wrapper<'a> {
    out: Buffer,
    separator: &'a str,
    width: usize,
    breaks_words: bool,
    breaks_at_hyphens: bool,
}

impl Wrapper<'_> {
    /// Writes a paragraph, with as many words on each line as fit.
    fn wrap(&mut self, letters: &[char]) -> Result<(), Error> {
        let is_space = |index: usize| letters[index].is_ascii_whitespace();
        let is_word = |range: std::ops::Range<usize>| {
            letters.get(range).is_some_and(|part| part.iter().all(|letter| letter.is_alphabetic()))
        };
        let follows_hyphen =
            |at: usize| at >= 3 && letters[at - 1] == '-' && is_word(at - 3..at - 1) && is_word(at..at + 2);
        let may_break =
            |at: &usize| is_space(*at) != is_space(*at - 1) || (self.breaks_at_hyphens && follows_hyphen(*at));
        let mut breaks = (1..letters.len()).filter(may_break).chain([letters.len()]).peekable();

        let (mut start, mut separator) = (0, "");
        while start < letters.len() {
            if !separator.is_empty() && is_space(start) {
                start = breaks.next().unwrap_or(letters.len());
                continue;
            }
            let (mut end, limit) = (start, start.saturating_add(self.width));
            while let Some(fitting) = breaks.next_if(|next| *next <= limit) {
                end = fitting;
            }
            if breaks.peek().is_some_and(|next| next - end > self.width) {
                if self.breaks_words {
                    end = limit;
                } else if end == start {
                    end = breaks.next().unwrap_or(letters.len());
                }
            }
            let line = String::from_iter(&letters[start..end]);
            if !line.trim_ascii_end().is_empty() {
                self.out.push(separator)?;
                self.out.push(line.trim_ascii_end())?;
                separator = self.separator;
            }
            start = end;
        }
        Ok(())
    }
}
