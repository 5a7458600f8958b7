//! The local terminal, while a remote one does the editing and the echoing.

use std::io::{stdin, stdout};

use leasehand_client::TerminalSize;
use rustix::termios::{self, OptionalActions, Termios};

/// Holds the modes to go back to.
pub struct Raw(Termios);

/// Watches what is typed for the escape character at the start of a line.
pub struct Escape {
    character: u8,
    at_line_start: bool,
    pending: bool,
}

pub fn size() -> TerminalSize {
    let size = termios::tcgetwinsize(stdin()).or_else(|_| termios::tcgetwinsize(stdout()));
    size.map(|size| TerminalSize { columns: size.ws_col.into(), rows: size.ws_row.into() }).unwrap_or_default()
}

impl Raw {
    pub fn enter() -> Option<Raw> {
        let before = termios::tcgetattr(stdin()).ok()?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(stdin(), OptionalActions::Drain, &raw).ok().map(|()| Raw(before))
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        _ = termios::tcsetattr(stdin(), OptionalActions::Drain, &self.0);
    }
}

impl Escape {
    pub fn new(character: u8) -> Escape {
        Escape { character, at_line_start: true, pending: false }
    }

    /// What to pass on, or none if the user asks to end the session.
    pub fn filter(&mut self, typed: &[u8]) -> Option<Vec<u8>> {
        let mut passed = Vec::with_capacity(typed.len() + 1);
        for &byte in typed {
            match (std::mem::take(&mut self.pending), byte == self.character) {
                (true, false) if byte == b'.' => return None,
                (true, false) => passed.extend([self.character, byte]),
                (false, true) if self.at_line_start => self.pending = true,
                _ => passed.push(byte),
            }
            self.at_line_start = matches!(byte, b'\r' | b'\n');
        }
        Some(passed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_escape_counts_only_at_the_start_of_a_line_however_the_keys_arrive() {
        let mut escape = Escape::new(b'~');
        assert_eq!(escape.filter(b"ls ~.\r~/bin\r~~.\r~").unwrap(), b"ls ~.\r~/bin\r~.\r");
        assert_eq!(escape.filter(b"."), None);
    }
}
