//! The error that every parser returns, and the means to quote and correct users' text in it.

use std::fmt::Display;

/// Characters of quoted text that a message shows.
const MAX_QUOTED: usize = 120;

/// Text that was refused. The message names the cause and the right form, and is safe to print on a terminal.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct SyntaxError {
    message: String,
}

impl SyntaxError {
    pub(super) fn new(message: String) -> Self {
        Self { message }
    }

    pub(super) fn invalid(what: &str, text: &str, problem: impl Display) -> Self {
        Self::new(format!("invalid {what} {}: {problem}", quote(text)))
    }
}

pub(super) fn quote(text: &str) -> String {
    format!("`{}`", escape(text))
}

/// Makes text safe for a terminal, and cuts it so that a huge input does not bury the remedy.
pub(super) fn escape(text: &str) -> String {
    let mut shown = String::new();
    for c in text.chars() {
        if shown.len() >= MAX_QUOTED {
            shown.push('…');
            break;
        }
        match c {
            '\'' | '"' | '\\' => shown.push(c),
            _ => shown.extend(c.escape_debug()),
        }
    }
    shown
}

/// The option that `typed` is most likely a misspelling of, if one is near enough.
pub(super) fn nearest<T: AsRef<str>>(typed: &str, options: impl IntoIterator<Item = T>) -> Option<T> {
    // Distance takes quadratic time, and is measured against a whole fleet.
    if typed.len() > MAX_QUOTED {
        return None;
    }
    let typed = typed.to_lowercase();
    let tolerated = (typed.len() / 3).clamp(1, 3);
    options
        .into_iter()
        .filter(|option| option.as_ref().len().abs_diff(typed.len()) <= tolerated)
        .map(|option| (strsim::osa_distance(&typed, &option.as_ref().to_lowercase()), option))
        .filter(|(distance, _)| *distance <= tolerated)
        .min_by_key(|(distance, _)| *distance)
        .map(|(_, option)| option)
}

/// A clause to append to a problem, or nothing.
pub(super) fn did_you_mean(spelling: Option<impl AsRef<str>>) -> String {
    spelling.map(|spelling| format!(" (did you mean {}?)", quote(spelling.as_ref()))).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quoted_text_is_escaped_and_cut() {
        assert_eq!(quote("a\x1b[2J\n\u{202e}'é'"), r"`a\u{1b}[2J\n\u{202e}'é'`");
        assert_eq!(quote(&"x".repeat(500)), format!("`{}…`", "x".repeat(MAX_QUOTED)));
    }

    #[test]
    fn only_a_near_miss_is_suggested() {
        assert_eq!(nearest("WBE-1", ["db-1", "web-1"]), Some("web-1"));
        assert_eq!(nearest("cache", ["db-1", "web-1"]), None);
    }
}
