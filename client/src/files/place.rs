//! A file's text, decoded, and places in it that errors point to.

use std::fmt::{self, Display};
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use leasehand_types::syntax::format_size;

use crate::{Error, Result};

const MAX_FILE_BYTES: u64 = 2 << 20;
/// Characters of a line or a value that a message shows.
const MAX_SHOWN: usize = 120;

#[derive(Debug)]
pub struct Text {
    pub path: PathBuf,
    /// With every line end as `\n`.
    pub body: String,
}

/// Lines and columns count from 1.
#[derive(Clone, Debug)]
pub struct Place {
    pub text: Rc<Text>,
    pub line: usize,
    pub column: usize,
}

impl Text {
    /// Reads UTF-8 or UTF-16, with or without a byte order mark.
    pub fn read(path: &Path) -> Result<Rc<Text>> {
        Text::read_from(File::open(path), path)
    }

    /// The same for a stream, which messages call `path`.
    pub fn read_from(input: io::Result<impl Read>, path: &Path) -> Result<Rc<Text>> {
        let mut bytes = Vec::new();
        let read = input.and_then(|input| input.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
        read.map_err(|cause| Error::Invalid(format!("cannot read {}: {cause}", path.display())))?;
        if bytes.len() as u64 > MAX_FILE_BYTES {
            let (path, limit) = (path.display(), format_size(MAX_FILE_BYTES));
            return Err(Error::Invalid(format!("{path} is larger than the limit of {limit}; send data with `sync`")));
        }
        let (body, whole) = decode(&bytes);
        // Some editors and copies end a file with Ctrl-Z or padding.
        let body = body.trim_start_matches('\u{feff}').trim_end_matches(['\u{1a}', '\0']);
        let text = Rc::new(Text { path: path.to_owned(), body: body.replace("\r\n", "\n").replace('\r', "\n") });
        match text.body.find('\0') {
            Some(offset) => Err(text.at(offset).fault("this is a NUL byte; save the file as UTF-8 text")),
            None if !whole => Err(text.at(text.body.len()).fault("the text stops being UTF-8 here; save it as UTF-8")),
            None => Ok(text),
        }
    }

    pub fn at(self: &Rc<Text>, offset: usize) -> Place {
        let before = &self.body[..offset];
        let column = before.chars().rev().take_while(|c| *c != '\n').count() + 1;
        Place { text: self.clone(), line: before.matches('\n').count() + 1, column }
    }
}

impl Place {
    /// The problem behind its place, and then the line with a mark under that place.
    pub fn fault(&self, problem: impl Display) -> Error {
        let column = self.column;
        let mut message = format!("{self}: {problem}");
        let skipped = column.saturating_sub(MAX_SHOWN * 2 / 3);
        let shown = self.whole_line().chars().skip(skipped).take(MAX_SHOWN);
        let shown: String = shown.map(|c| if c.is_control() { ' ' } else { c }).collect();
        if !shown.trim().is_empty() {
            message += &format!("\n  {}\n  {:>width$}", shown.trim_end(), "^", width = column - skipped);
        }
        Error::Invalid(message)
    }

    pub fn whole_line(&self) -> &str {
        self.text.body.split('\n').nth(self.line.saturating_sub(1)).unwrap_or_default()
    }

    /// Where a path that is written here leads.
    pub fn resolve(&self, path: &str) -> PathBuf {
        self.text.path.parent().unwrap_or(Path::new("")).join(path)
    }
}

impl Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{}", self.text.path.display(), self.line, self.column)
    }
}

/// Users' text, short and safe to print.
pub fn quote(text: &str) -> String {
    let shown = text.chars().take(MAX_SHOWN).map(|c| match c {
        '\'' | '"' | '\\' => c.to_string(),
        _ => c.escape_debug().to_string(),
    });
    let more = if text.chars().nth(MAX_SHOWN).is_some() { "…" } else { "" };
    format!("`{}{more}`", shown.collect::<String>())
}

/// The text up to the first fault in its encoding, and whether that is all of it.
fn decode(bytes: &[u8]) -> (String, bool) {
    let unit: fn([u8; 2]) -> u16 = match bytes {
        [0xff, 0xfe, ..] | [1..=255, 0, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] | [0, 1..=255, ..] => u16::from_be_bytes,
        _ => {
            let valid = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
            return (valid.to_owned(), valid.len() == bytes.len());
        }
    };
    let units = bytes.as_chunks().0.iter().copied().map(unit);
    let text: String = char::decode_utf16(units).map_while(Result::ok).collect();
    let whole = text.encode_utf16().count() * 2 == bytes.len();
    (text, whole)
}
