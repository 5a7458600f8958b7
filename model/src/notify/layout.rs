//! Fits paragraphs into a message of limited size, so that a long one cannot crowd the others out.

use crate::admission::clipped;

/// What begins a line under a headline, and a line of output.
const INDENT: &str = "\n  ";
const OUTPUT_INDENT: &str = "\n    | ";
/// No headline is cut to less, even if the message then exceeds its limit.
const MIN_HEADLINE_BYTES: usize = 100;

/// The headline and the command are always shown. Lines get the room that is left, and output what they leave.
pub(super) struct Paragraph {
    pub headline: String,
    pub parts: Vec<Part>,
    pub command: Option<String>,
}

pub(super) enum Part {
    Line(String),
    /// The lines of one stream. It is cut from its start, since an error is mostly at the end.
    Output(Vec<String>),
}

pub(super) fn fit(paragraphs: &[Paragraph], limit: usize) -> String {
    let share = largest_share(paragraphs.iter().map(|paragraph| paragraph.write(usize::MAX).len()), limit);
    paragraphs.iter().map(|paragraph| paragraph.write(share)).collect()
}

impl Paragraph {
    fn write(&self, limit: usize) -> String {
        let end = self.command.as_ref().map_or("\n".into(), |command| format!("{INDENT}{command}\n"));
        let mut text = clipped(&self.headline, limit.saturating_sub(end.len()).max(MIN_HEADLINE_BYTES));
        let (mut room, mut shown, mut outputs) = (limit.saturating_sub(text.len() + end.len()), 0, Vec::new());
        for part in &self.parts {
            match part {
                Part::Line(line) if INDENT.len() + line.len() > room => break,
                Part::Line(line) => room -= INDENT.len() + line.len(),
                Part::Output(lines) => outputs.push(tail(lines, usize::MAX).len()),
            }
            shown += 1;
        }
        let share = largest_share(outputs.into_iter(), room);
        for part in &self.parts[..shown] {
            text += &match part {
                Part::Line(line) => format!("{INDENT}{line}"),
                Part::Output(lines) => tail(lines, share),
            };
        }
        text + &end
    }
}

/// The size to which the largest of these must be cut for all to fit in `room`.
fn largest_share(sizes: impl Iterator<Item = usize>, mut room: usize) -> usize {
    let mut sizes = Vec::from_iter(sizes);
    sizes.sort_unstable();
    for (index, size) in sizes.iter().enumerate() {
        let share = room / (sizes.len() - index);
        if *size > share {
            return share;
        }
        room -= size;
    }
    usize::MAX
}

/// The end of some output in at most `room` bytes. An ellipsis begins a line that is cut.
fn tail(lines: &[String], mut room: usize) -> String {
    let mut kept = Vec::new();
    for line in lines.iter().rev() {
        if OUTPUT_INDENT.len() + line.len() > room {
            if let Some(bytes) = room.checked_sub(OUTPUT_INDENT.len() + '…'.len_utf8()) {
                kept.push(format!("{OUTPUT_INDENT}…{}", &line[line.ceil_char_boundary(line.len() - bytes)..]));
            }
            break;
        }
        room -= OUTPUT_INDENT.len() + line.len();
        kept.push(format!("{OUTPUT_INDENT}{line}"));
    }
    kept.into_iter().rev().collect()
}
