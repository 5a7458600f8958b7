//! Keeps the control characters in hosts' and users' text from acting on a terminal.

use std::fmt::Write;

use unicode_width::UnicodeWidthChar;

/// The longest colour sequence that is dropped. A longer one is shown like any other control sequence.
const MAX_COLOUR: usize = 48;

/// Whether a terminal would act on `c`, or reorder the text around it.
pub fn is_unsafe(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Spells out every unsafe character, line ends included.
pub fn line(text: &str) -> String {
    spell_out(text, is_unsafe)
}

/// The same, and also those that take no room or pass for a space. They are harmless in output, but not in a command.
pub fn exact_line(text: &str) -> String {
    spell_out(text, |c| is_unsafe(c) || (c != ' ' && c.is_whitespace()) || c.width() == Some(0))
}

fn spell_out(text: &str, is_spelled: impl Fn(char) -> bool) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if is_spelled(c) { spell(c, &mut shown) } else { shown.push(c) }
    }
    shown
}

fn spell(c: char, shown: &mut String) {
    _ = match c {
        '\n' | '\r' | '\t' => write!(shown, "{}", c.escape_default()),
        '\0'..='\x7f' => write!(shown, "\\x{:02x}", c as u32),
        _ => write!(shown, "{}", c.escape_unicode()),
    };
}

/// How many bytes at the end of `bytes` begin a UTF-8 character that later bytes could complete.
pub fn unfinished_character(bytes: &[u8]) -> usize {
    let begins_one = |count: &usize| {
        str::from_utf8(&bytes[bytes.len() - count..]).is_err_and(|e| e.valid_up_to() == 0 && e.error_len().is_none())
    };
    (1..=bytes.len().min(3)).find(begins_one).unwrap_or(0)
}

/// Turns a stream of any bytes, cut anywhere, into text that is safe on a terminal.
///
/// Tabs and line feeds stay. A carriage return ends the line, so that it cannot overwrite the host's name. Colours are
/// dropped, since programs emit them unasked. Everything else that is unsafe, or is not UTF-8, is spelled out.
#[derive(Default)]
pub struct Scrubber {
    unfinished: Vec<u8>,
    /// The start of what may be a colour sequence.
    sequence: String,
    after_return: bool,
}

impl Scrubber {
    pub fn push(&mut self, data: &[u8]) -> String {
        let mut bytes = std::mem::take(&mut self.unfinished);
        bytes.extend_from_slice(data);
        self.unfinished = bytes.split_off(bytes.len() - unfinished_character(&bytes));
        self.scrub(&bytes)
    }

    /// Gives up what was kept back in case more followed.
    pub fn finish(&mut self) -> String {
        let bytes = std::mem::take(&mut self.unfinished);
        let mut shown = self.scrub(&bytes);
        self.abandon_sequence(&mut shown);
        shown
    }

    fn scrub(&mut self, bytes: &[u8]) -> String {
        let mut shown = String::with_capacity(bytes.len());
        for piece in bytes.utf8_chunks() {
            piece.valid().chars().for_each(|c| self.character(c, &mut shown));
            for byte in piece.invalid() {
                self.abandon_sequence(&mut shown);
                self.after_return = false;
                _ = write!(shown, "\\x{byte:02x}");
            }
        }
        shown
    }

    fn character(&mut self, c: char, shown: &mut String) {
        match (self.sequence.len(), c) {
            (0, _) => {}
            (1, '[') | (2..MAX_COLOUR, '0'..='9' | ';' | ':') => return self.sequence.push(c),
            // `K` clears to the end of the line, and comes with the colours of grep and gcc.
            (2.., 'm' | 'K') => return self.sequence.clear(),
            _ => self.abandon_sequence(shown),
        }
        let after_return = std::mem::replace(&mut self.after_return, c == '\r');
        match c {
            '\x1b' => self.sequence.push(c),
            '\n' | '\r' if after_return => {}
            '\n' | '\r' => shown.push('\n'),
            _ if c != '\t' && is_unsafe(c) => spell(c, shown),
            _ => shown.push(c),
        }
    }

    fn abandon_sequence(&mut self, shown: &mut String) {
        *shown += &line(&std::mem::take(&mut self.sequence));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scrubbed<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> String {
        let mut scrubber = Scrubber::default();
        let shown: String = pieces.into_iter().map(|piece| scrubber.push(piece)).collect();
        shown + &scrubber.finish()
    }

    #[test]
    fn the_result_is_the_same_wherever_the_stream_is_cut() {
        for (bytes, expected) in [
            ("é\t日本🙂\n".as_bytes(), "é\t日本🙂\n"),
            (b"\x1b[1;31mred\x1b[m\x1b[K", "red"),
            (b"\x1b[2J\x1b]0;title\x07", r"\x1b[2J\x1b]0;title\x07"),
            (b"\x1b\x1b[0m[2J", r"\x1b[2J"),
            ("\u{9b}2J\u{202e}\x7f".as_bytes(), r"\u{9b}2J\u{202e}\x7f"),
            (b"\x9b2J\xff\xe6\x97", r"\x9b2J\xff\xe6\x97"),
            (b"a\r\nb\rc\n\n", "a\nb\nc\n\n"),
            (b"end\x1b[3", r"end\x1b[3"),
        ] {
            for at in 0..=bytes.len() {
                assert_eq!(scrubbed([&bytes[..at], &bytes[at..]]), expected, "cut at {at}");
            }
            assert_eq!(scrubbed(bytes.chunks(1)), expected);
        }
    }

    #[test]
    fn no_pair_of_bytes_gets_an_unsafe_character_through() {
        for pair in (0..=u16::MAX).map(u16::to_be_bytes) {
            let shown = scrubbed(pair.chunks(1));
            assert!(!shown.contains(|c| is_unsafe(c) && c != '\n' && c != '\t'), "{pair:?} gave {shown:?}");
        }
    }

    #[test]
    fn an_endless_sequence_is_not_kept_back() {
        let shown = Scrubber::default().push(&[b"\x1b[".as_slice(), &[b'1'; 1000]].concat());
        assert_eq!(shown, format!("\\x1b[{}", "1".repeat(1000)));
    }
}
