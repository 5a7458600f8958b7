//! Lets a recording draw on the terminal, and do nothing else there.
//!
//! The recorded user chose every byte, and an admin is watching. Some control sequences would set the clipboard or the
//! title, and others make the terminal answer, which types into the admin's shell. So only known ones are passed on.

use std::fmt::Write;

use anstyle_parse::{Params, Parser, Perform};

use crate::console::scrub;

/// The last bytes of the sequences that move the cursor, erase, insert, scroll and colour.
const DRAWING: &[u8] = b"@ABCDEFGHJKLMPSTX`abdefmrsu";
/// The private modes for wrapping, for showing the cursor, and for the screen of a full-screen program.
const MODES: [u16; 5] = [7, 25, 47, 1047, 1049];
/// Saves the cursor, takes back any scrolling region, and puts the cursor back. Then it undoes colours, line drawing and
/// those modes.
const RESTORE: &str = "\x1b7\x1b[r\x1b8\x1b[0m\x1b(B\x1b[?7h\x1b[?25h";

pub struct Filter {
    parser: Parser,
    screen: Screen,
}

#[derive(Default)]
struct Screen {
    /// Otherwise only text and its line ends are kept.
    is_terminal: bool,
    is_alternate: bool,
    is_in_line: bool,
    passed: String,
}

impl Filter {
    pub fn new(is_terminal: bool) -> Filter {
        Filter { parser: Parser::default(), screen: Screen { is_terminal, ..Screen::default() } }
    }

    /// The output may be cut anywhere.
    pub fn pass(&mut self, output: &str) -> String {
        output.bytes().for_each(|byte| self.parser.advance(&mut self.screen, byte));
        std::mem::take(&mut self.screen.passed)
    }

    /// What leaves the terminal fit for use, wherever the playing has stopped.
    pub fn finish(self) -> String {
        let Screen { is_terminal, is_alternate, is_in_line, .. } = self.screen;
        let parts = [(is_alternate, "\x1b[?1049l"), (is_terminal, RESTORE), (is_in_line, "\n")];
        parts.into_iter().filter_map(|(is_needed, text)| is_needed.then_some(text)).collect()
    }
}

impl Perform for Screen {
    fn print(&mut self, character: char) {
        self.is_in_line = true;
        self.passed.push(if scrub::is_unsafe(character) { char::REPLACEMENT_CHARACTER } else { character });
    }

    fn execute(&mut self, byte: u8) {
        self.is_in_line &= byte != b'\n';
        if b"\n\t".contains(&byte) || (self.is_terminal && b"\r\x08".contains(&byte)) {
            self.passed.push(byte.into());
        }
    }

    fn csi_dispatch(&mut self, params: &Params, intermediates: &[u8], is_overlong: bool, action: u8) {
        let numbers =
            Vec::from_iter(params.iter().map(|group| Vec::from_iter(group.iter().map(u16::to_string)).join(":")));
        match (intermediates, action) {
            _ if is_overlong || !self.is_terminal => {}
            // This would erase the watcher's own scrollback.
            ([], b'J') if numbers.first().is_some_and(|number| number == "3") => {}
            ([], _) if DRAWING.contains(&action) => {
                _ = write!(self.passed, "\x1b[{}{}", numbers.join(";"), action as char)
            }
            (b"?", b'h' | b'l') => {
                for mode in params.iter().flatten().filter(|mode| MODES.contains(mode)) {
                    self.is_alternate = if *mode > 25 { action == b'h' } else { self.is_alternate };
                    _ = write!(self.passed, "\x1b[?{mode}{}", action as char);
                }
            }
            _ => {}
        }
    }

    fn esc_dispatch(&mut self, intermediates: &[u8], _: bool, byte: u8) {
        // These save and restore the cursor, move it by a line, and choose between letters and line drawing.
        if self.is_terminal
            && matches!((intermediates, byte), ([], b'7' | b'8' | b'D' | b'E' | b'M') | (b"(", b'0' | b'B'))
        {
            self.passed.extend([&[0x1b], intermediates, &[byte]].concat().into_iter().map(char::from));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: &str =
        "\x1b]52;c;cm0=\x07\x1b]0;title\x1b\\\x1b[6n\x1b[c\x1b[21t\x1bP$qm\x1b\\\x1b[?1000h\x1b[3J\x1bZ\x05";

    #[test]
    fn drawing_is_passed_on_however_it_is_cut_and_nothing_else_is() {
        let (mut filter, drawing) = (Filter::new(true), "\x1b[1;38:5:9mé\x1b[2;3H\r\n\x1b[?1049h");
        let passed = String::from_iter(format!("{HOSTILE}{drawing}").chars().map(|c| filter.pass(&c.to_string())));
        assert_eq!(passed, drawing);
        assert!(filter.finish().starts_with("\x1b[?1049l"));
    }

    #[test]
    fn a_pipe_gets_only_the_text() {
        let mut filter = Filter::new(false);
        assert_eq!(filter.pass(&format!("{HOSTILE}\x1b[1ma\u{202e}\r\nb")) + &filter.finish(), "a\u{fffd}\nb\n");
    }
}
