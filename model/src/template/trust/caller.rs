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
pub const OPTION: (&str, &str) = ("be an option", "a `--` before it, `choices` on the input, or `| safe` allows that");

/// Which of the values that templates see were written by a runbook's caller.
#[derive(Clone, Debug, Default)]
pub(crate) struct CallerText {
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
    let not_plain = || insertions.iter().find(|insertion| !is_whole_name(text, insertion));
    match guard {
        Guard::Target => not_plain().map(|culprit| {
            (culprit, "be more than a plain name in a target", "several names must come as a list, with `type: list`")
        }),
        Guard::Destination if !text.starts_with('-') => {
            not_plain().map(|culprit| (culprit, "be more than a plain name in ssh's destination", CHOICES_OR_SAFE))
        }
        Guard::Argument(Argument::SshOption) => {
            insertions.first().map(|culprit| (culprit, "set an option of ssh", CHOICES_OR_SAFE))
        }
        Guard::Argument(Argument::ScriptPath) if leading().is_some() => {
            leading().map(|culprit| (culprit, "name a shell's script", CHOICES_OR_SAFE))
        }
        Guard::Argument(kind) => {
            let option = leading().filter(|_| kind != Argument::Operand && text.starts_with('-'));
            option.map(|culprit| (culprit, OPTION.0, OPTION.1)).or_else(|| parent(&AROUND_PATH))
        }
        Guard::Shell(_) | Guard::Remote { .. } | Guard::Input(_) => parent(&AROUND_PATH_IN_CODE),
        Guard::Path | Guard::Program | Guard::Destination | Guard::Account(_) => None,
    }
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
