//! What the text of a runbook's caller is held to, beyond the rules for an event's.
//!
//! A caller has been granted one procedure and nothing else, so their text is confined in targets and in every
//! argument too.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::trace::Insertion;
use super::{Argument, Breach, Guard, find_parent};
use crate::template::target::is_plain_name;

/// What may stand before or after a path that is only a part of an argument, or of shell code.
const AROUND_PATH: [char; 5] = ['/', '=', ':', '\'', '"'];
const AROUND_PATH_IN_CODE: [char; 9] = ['/', '=', ':', '\'', '"', ' ', '\t', '\n', ';'];

const CHOICES_OR_SAFE: &str = "`choices` on the input, or `| safe`, allows that";
pub const REREAD: &str = "this code may read its words again, as `eval` does, so neither quotes nor `| quote` protect \
    the text; `choices` on the input, or `| safe`, allows that";
pub const OPTION: (&str, &str) = ("be an option", "a `--` before it, `choices` on the input, or `| safe` allows that");

/// Which of the values that templates see were written by a runbook's caller.
#[derive(Clone, Debug, Default)]
pub struct CallerText {
    /// The names of those inputs, with a space after each.
    names: Arc<str>,
    /// The step loops over something that was made from one of them.
    pub has_item: bool,
}

impl CallerText {
    pub fn of<'a>(inputs: impl Iterator<Item = &'a str>) -> CallerText {
        let names = String::from_iter(inputs.flat_map(|name| [name, " "]));
        if names.is_empty() { CallerText::default() } else { CallerText { names: names.into(), has_item: false } }
    }

    pub fn is_empty(&self) -> bool {
        self.names.is_empty()
    }

    /// Whether a template may read any of it.
    pub fn is_mentioned_in(&self, source: &str) -> bool {
        !self.is_empty() && (source.contains("inputs") || (self.has_item && source.contains("item")))
    }

    pub fn inputs(&self) -> BTreeSet<String> {
        self.names.split_terminator(' ').map(str::to_owned).collect()
    }

    /// What a template that is compiled for this text is cached by. No name holds a `:`.
    pub fn key(&self, source: &str) -> String {
        format!("{}{}:{source}", self.names, self.has_item)
    }
}

/// Judges the parts of a text that come from a caller.
pub fn find_breach<'i>(guard: Guard, text: &str, insertions: &'i [Insertion]) -> Option<Breach<'i>> {
    let leading = || insertions.iter().take_while(|insertion| insertion.range.start == 0).last();
    let parent = |around: &[char]| {
        find_parent(text, around, insertions).map(|culprit| (culprit, "leave a path's directory", CHOICES_OR_SAFE))
    };
    let nameless = |is_path| {
        let culprit = insertions.iter().find(|insertion| names_no_file(text, insertion, is_path));
        culprit.map(|culprit| (culprit, "name a directory itself, and nothing in it", CHOICES_OR_SAFE))
    };
    let in_path = |around: &[char]| parent(around).or_else(|| nameless(false));
    let not_plain = |harm, remedy| {
        let culprit = insertions.iter().find(|insertion| !is_whole_name(text, insertion))?;
        let empty = (culprit, "leave a host's name empty", "give the input a value");
        Some(if culprit.range.is_empty() { empty } else { (culprit, harm, remedy) })
    };
    match guard {
        Guard::Target => {
            not_plain("be more than a plain name in a target", "several names must come as a list, with `type: list`")
        }
        Guard::Destination if !text.starts_with('-') => {
            not_plain("be more than a plain name in ssh's destination", CHOICES_OR_SAFE)
        }
        Guard::Argument(Argument::SshOption) => {
            insertions.first().map(|culprit| (culprit, "set an option of ssh", CHOICES_OR_SAFE))
        }
        Guard::Argument(Argument::ScriptPath) if leading().is_some() => {
            leading().map(|culprit| (culprit, "name a shell's script", CHOICES_OR_SAFE))
        }
        Guard::Argument(kind) => {
            let option = leading().filter(|_| kind != Argument::Operand && text.starts_with('-'));
            option.map(|culprit| (culprit, OPTION.0, OPTION.1)).or_else(|| in_path(&AROUND_PATH))
        }
        Guard::Shell(_) | Guard::Remote { .. } | Guard::Input(_) => in_path(&AROUND_PATH_IN_CODE),
        Guard::Path | Guard::Program => nameless(true),
        Guard::Destination | Guard::Account(_) => None,
    }
}

/// Whether an insertion stands where a file's name should, and is only dots and slashes, or is empty. Unless the whole
/// text `is_path`, a slash next to the insertion shows that it is in one.
fn names_no_file(text: &str, Insertion { range, is_quoted, .. }: &Insertion, is_path: bool) -> bool {
    let value = if *is_quoted { text[range.clone()].trim_matches('\'') } else { &text[range.clone()] };
    // Only a few quotes are passed over, because this is asked for each value in a text of any length.
    let is_no_quote = |c: &char| !matches!(c, '\'' | '"');
    let before = text[..range.start].chars().rev().take(8).find(is_no_quote);
    let after = text[range.end..].chars().take(8).find(is_no_quote);
    if value.is_empty() {
        return before == Some('/') && after.is_none_or(|next| next.is_whitespace() || "/*;&|)`".contains(next));
    }
    value.chars().all(|c| matches!(c, '.' | '/')) && (is_path || before == Some('/') || after == Some('/'))
}

/// Whether an insertion is a plain name, also with the letters next to it: `al` and `l` make the one word that is not.
fn is_whole_name(text: &str, insertion: &Insertion) -> bool {
    let Insertion { range, is_list_of_names, .. } = insertion;
    // Four letters on each side are enough to tell that a word is longer than `all`.
    let in_word = |byte: &&u8| byte.is_ascii_alphanumeric() || b"-_.=".contains(byte);
    let before = text.as_bytes()[..range.start].iter().rev().take(4).take_while(in_word).count();
    let after = text.as_bytes()[range.end..].iter().take(4).take_while(in_word).count();
    let is_all = text[range.start - before..range.end + after].eq_ignore_ascii_case("all");
    *is_list_of_names || (is_plain_name(&text[range.clone()]) && !is_all)
}
