//! Writes a session's output as asciicast version 2: a line of JSON for the terminal, and then one for each thing shown.

use std::time::Duration;

use leasehand_model::{Login, Stream, TerminalSize, Timestamp};
use serde_json::json;

/// What players are told for a session that has no terminal, or has not said its size.
const DEFAULT_SIZE: TerminalSize = TerminalSize { columns: 80, rows: 24 };
/// The marker that closes a recording. `replay` and the dashboard's player know it by this text.
const END: &str = "end of the recording";

/// Turns what passes in a session into lines, which its owner [takes](Self::take) from time to time.
pub struct Encoder {
    has_terminal: bool,
    /// For each stream, the start of a character whose rest has yet to come. The format has only text.
    unfinished: [Vec<u8>; 2],
    lines: Vec<u8>,
}

impl Encoder {
    pub fn new(login: &Login, title: &str, start: Timestamp) -> Encoder {
        let TerminalSize { columns, rows } = known(login.terminal.unwrap_or_default());
        let mut header =
            json!({"version": 2, "width": columns, "height": rows, "timestamp": start.0 / 1000, "title": title});
        if !login.command.is_empty() {
            header["command"] = login.command.as_str().into();
        }
        let lines = format!("{header}\n").into_bytes();
        Encoder { has_terminal: login.terminal.is_some(), unfinished: Default::default(), lines }
    }

    pub fn output(&mut self, at: Duration, stream: Stream, data: &[u8]) {
        let held = &mut self.unfinished[usize::from(stream != Stream::Stdout)];
        let mut bytes = [&std::mem::take(held), data].concat();
        let last = bytes.utf8_chunks().last().map_or(&[][..], |piece| piece.invalid());
        if str::from_utf8(last).is_err_and(|error| error.error_len().is_none()) {
            *held = bytes.split_off(bytes.len() - last.len());
        }
        let text = String::from_utf8_lossy(&bytes);
        // A player is a terminal, on which a bare line feed does not go back to the first column.
        let text = if self.has_terminal { text } else { text.replace('\n', "\r\n").into() };
        if !text.is_empty() {
            self.event(at, "o", &text);
        }
    }

    pub fn resize(&mut self, at: Duration, size: TerminalSize) {
        let TerminalSize { columns, rows } = known(size);
        self.event(at, "r", &format!("{columns}x{rows}"));
    }

    /// A remark of the controller's, which no output can imitate.
    pub fn marker(&mut self, at: Duration, text: &str) {
        self.event(at, "m", text);
    }

    /// The last line, without which a recording is known to have been cut short.
    pub fn end(&mut self, at: Duration) {
        self.marker(at, END);
    }

    /// How many bytes wait to be taken.
    pub fn len(&self) -> usize {
        self.lines.len()
    }

    /// The whole lines since the last call.
    pub fn take(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.lines)
    }

    fn event(&mut self, at: Duration, code: &str, text: &str) {
        self.lines.extend(json!([at.as_millis() as f64 / 1000.0, code, text]).to_string().bytes().chain(*b"\n"));
    }
}

fn known(size: TerminalSize) -> TerminalSize {
    if size.columns == 0 || size.rows == 0 { DEFAULT_SIZE } else { size }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_character_that_is_cut_in_two_stays_whole_and_other_bytes_are_replaced() {
        let (mut encoder, at) = (Encoder::new(&Login::default(), "t", Timestamp(2_000)), Duration::from_millis(1_500));
        encoder.output(at, Stream::Stdout, b"a\xc3");
        encoder.output(at, Stream::Stderr, b"\xff\n");
        encoder.output(at, Stream::Stdout, b"\xa9");
        let expected = [
            r#"{"height":24,"timestamp":2,"title":"t","version":2,"width":80}"#,
            r#"[1.5,"o","a"]"#,
            "[1.5,\"o\",\"\u{fffd}\\r\\n\"]",
            r#"[1.5,"o","é"]"#,
        ];
        assert_eq!(Vec::from_iter(str::from_utf8(&encoder.take()).unwrap().lines()), expected);
    }
}
