//! Rows of text in aligned columns.

use std::fmt::Display;

use leasehand_client::Stream;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use super::{Console, Tone, scrub};

/// One long value pads no other row by more than this.
const MAX_COLUMN: usize = 48;

pub struct Table {
    rows: Vec<Vec<Cell>>,
}

pub struct Cell {
    text: String,
    tone: Tone,
}

impl Cell {
    /// Empty text becomes `-`, so that every row has as many fields as the heading.
    pub fn toned(tone: impl Into<Tone>, text: impl Display) -> Cell {
        let text = scrub::line(&text.to_string());
        Cell { text: if text.is_empty() { "-".to_owned() } else { text }, tone: tone.into() }
    }

    pub fn plain(text: impl Display) -> Cell {
        Cell::toned(Tone::Plain, text)
    }

    pub fn state(state: impl Into<Tone> + Display + Copy) -> Cell {
        Cell::toned(state, state)
    }

    pub fn optional(text: Option<impl Display>) -> Cell {
        text.map_or_else(|| Cell::plain(""), Cell::plain)
    }
}

impl Table {
    pub fn new(headings: &[&str]) -> Table {
        Table { rows: vec![headings.iter().map(|heading| Cell::toned(Tone::Strong, heading)).collect()] }
    }

    pub fn row(&mut self, cells: impl IntoIterator<Item = Cell>) {
        self.rows.push(cells.into_iter().collect());
    }

    /// Prints the table. If it has no rows, says `when_empty` on standard error instead.
    pub fn print(&self, console: &Console, when_empty: &str) {
        let [headings, _, ..] = self.rows.as_slice() else { return console.note(Tone::Plain, when_empty) };
        let mut widths = vec![0; headings.len()];
        for row in &self.rows {
            for (width, cell) in widths.iter_mut().zip(row) {
                *width = cell.text.width().min(MAX_COLUMN).max(*width);
            }
        }
        for row in &self.rows {
            let mut line = String::new();
            for (width, cell) in widths.iter().zip(row) {
                line += &console.paint(Stream::Stdout, cell.tone, &cell.text);
                line += &" ".repeat(width.saturating_sub(cell.text.width()) + 2);
            }
            console.painted(Stream::Stdout, line.trim_end());
        }
    }
}

/// The start of `text` that fits in `columns`.
pub(super) fn cut(text: &str, columns: usize) -> &str {
    let mut used = 0;
    let end = text.char_indices().find(|(_, c)| {
        used += c.width().unwrap_or(0);
        used > columns
    });
    end.map_or(text, |(at, _)| &text[..at])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_whatever_the_cells_hold() {
        let (console, mut table) = (Console::default(), Table::new(&["A", "B"]));
        table.row([Cell::plain("日本"), Cell::plain("")]);
        table.row([Cell::plain("a\nb\x07"), Cell::plain("c")]);
        table.print(&console, "none");
        assert_eq!(console.text(), "A         B\n日本      -\na\\nb\\x07  c\n");
    }

    #[test]
    fn an_empty_table_leaves_standard_output_empty() {
        let console = Console::default();
        Table::new(&["A"]).print(&console, "none");
        assert_eq!(console.written(Some(Stream::Stdout)), b"");
    }

    #[test]
    fn text_is_cut_by_its_width_on_screen() {
        assert_eq!((cut("日本語", 5), cut("abc", 3)), ("日本", "abc"));
    }
}
