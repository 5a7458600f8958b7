//! Prints text that somebody must judge, and whose author may want to mislead them.

use std::fmt::Display;

use leasehand_client::Stream;

use super::{Console, Tone, scrub, size, table};

/// What stands before the rest of a line that is too long for the terminal.
const CONTINUATION: &str = "    > ";
const MIN_COLUMNS: usize = 20;

impl Console {
    /// Prints a line whole, with every character that cannot be seen spelled out.
    ///
    /// Where a terminal wraps a line, padding could make its rest pass for a line of ours. So it is wrapped here, and
    /// each further part is marked.
    pub fn say_exactly(&self, tone: Tone, text: impl Display) {
        let is_wrapped = self.is_terminal(Stream::Stdout);
        let columns = if is_wrapped { size(Stream::Stdout).0.max(MIN_COLUMNS) } else { usize::MAX };
        let text = scrub::exact_line(&text.to_string());
        let (mut lead, mut rest) = ("", text.as_str());
        loop {
            let part = table::cut(rest, columns - lead.len());
            self.painted(Stream::Stdout, &self.paint(Stream::Stdout, tone, format_args!("{lead}{part}")));
            (lead, rest) = (CONTINUATION, &rest[part.len()..]);
            if rest.is_empty() {
                return;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn padding_cannot_begin_a_line_and_nothing_is_lost() {
        let (console, text) = (Console::fake_terminal(), format!("  a{}hosts: web-1", " ".repeat(5_000)));
        console.say_exactly(Tone::Plain, &text);
        let shown = console.text();
        assert!(shown.lines().count() > 1 && shown.lines().skip(1).all(|line| line.starts_with(CONTINUATION)));
        assert_eq!(shown.replace(&format!("\n{CONTINUATION}"), ""), text + "\n");
    }

    #[test]
    fn what_cannot_be_seen_is_spelled_out() {
        let console = Console::default();
        console.say_exactly(Tone::Plain, "é a\u{a0}b\u{200b}c\u{202e}d\u{e0041}\r\x1b[K");
        assert_eq!(console.text().trim_end(), r"é a\u{a0}b\u{200b}c\u{202e}d\u{e0041}\r\x1b[K");
    }
}
