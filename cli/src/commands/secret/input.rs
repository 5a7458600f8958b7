//! Reads a secret's value from standard input, and keeps a terminal from showing it.

use std::io::{self, IsTerminal, Read, Write, stderr, stdin};

use leasehand_model::limits::MAX_SECRET_BYTES;
use rustix::termios::{self, LocalModes, OptionalActions, SpecialCodeIndex, Termios};

use crate::exit::{Failure, Kind};

const BOM: &[u8] = b"\xef\xbb\xbf";
const CTRL_C: u8 = 3;
const CTRL_D: u8 = 4;
const BACKSPACE: u8 = 8;
const CTRL_U: u8 = 21;
const DELETE: u8 = 127;

/// Holds the modes to go back to.
struct Silent(Termios);

pub fn read(prompt: &str) -> Result<Vec<u8>, Failure> {
    if stdin().is_terminal() {
        return ask(prompt);
    }
    // Enough that a value past the limit is still past it once it is trimmed.
    let (mut bytes, most) = (Vec::new(), MAX_SECRET_BYTES + BOM.len() + 3);
    stdin().take(most as u64).read_to_end(&mut bytes).map_err(unreadable)?;
    Ok(trimmed(&bytes).to_vec())
}

/// One line loses the end that `echo` or an editor gave it. Several keep theirs, without which ssh refuses a key.
fn trimmed(bytes: &[u8]) -> &[u8] {
    let bytes = bytes.strip_prefix(BOM).unwrap_or(bytes);
    let line = bytes.strip_suffix(b"\r\n").or(bytes.strip_suffix(b"\n"));
    line.filter(|line| !line.contains(&b'\n')).unwrap_or(bytes)
}

/// It edits the line itself. The terminal would cut one at 4 KiB, and its Ctrl-C would leave the echo off.
fn ask(prompt: &str) -> Result<Vec<u8>, Failure> {
    let silent = Silent::enter().map_err(unreadable)?;
    _ = write!(stderr(), "{prompt}");
    let mut line = Vec::new();
    for byte in stdin().lock().bytes() {
        match byte.map_err(unreadable)? {
            b'\n' | b'\r' | CTRL_D => break,
            CTRL_C => return Err(Failure::new(Kind::Interrupted, "interrupted; nothing was set")),
            CTRL_U => line.clear(),
            BACKSPACE | DELETE => {
                let starts_character = |byte: &u8| byte & 0xc0 != 0x80;
                line.truncate(line.iter().rposition(starts_character).unwrap_or(0));
            }
            byte if line.len() <= MAX_SECRET_BYTES => line.push(byte),
            _ => {}
        }
    }
    if silent.swallow_rest().map_err(unreadable)? {
        return Err(Failure::invalid("more than one line was pasted; pass such a value in a file or a pipe"));
    }
    Ok(line)
}

impl Silent {
    fn enter() -> io::Result<Silent> {
        let silent = Silent(termios::tcgetattr(stdin())?);
        silent.set(1, 0).map(|()| silent)
    }

    /// Reads what is left of a paste, which the shell would otherwise show and run. True if there was any text.
    fn swallow_rest(&self) -> io::Result<bool> {
        self.set(0, 1)?;
        let is_text = |byte: u8| !byte.is_ascii_whitespace() && !byte.is_ascii_control();
        stdin().lock().bytes().try_fold(false, |seen, byte| Ok(is_text(byte?) || seen))
    }

    /// A read waits for `least` bytes, or for `tenths` of a second.
    fn set(&self, least: u8, tenths: u8) -> io::Result<()> {
        let mut modes = self.0.clone();
        modes.local_modes -= LocalModes::ECHO | LocalModes::ICANON | LocalModes::ISIG;
        modes.special_codes[SpecialCodeIndex::VMIN] = least;
        modes.special_codes[SpecialCodeIndex::VTIME] = tenths;
        Ok(termios::tcsetattr(stdin(), OptionalActions::Now, &modes)?)
    }
}

impl Drop for Silent {
    fn drop(&mut self) {
        _ = termios::tcsetattr(stdin(), OptionalActions::Flush, &self.0);
        _ = writeln!(stderr());
    }
}

fn unreadable(error: io::Error) -> Failure {
    Failure::invalid(format!("cannot read the value from standard input: {error}"))
}
