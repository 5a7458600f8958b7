//! Wildcard matching, for plain text and for event tags.

use std::fmt;
use std::str::FromStr;

use super::error::SyntaxError;

/// The longest tag pattern, in bytes.
const MAX_TAG_PATTERN: usize = 1024;

/// Whether all of `text` fits `pattern`, in which `*` is any run of characters and `?` is any one.
pub fn matches(pattern: &str, text: &str) -> bool {
    fits(pattern.chars(), text.chars(), '*', |wanted, found| wanted == '?' || wanted == found)
}

pub(super) fn matches_ignoring_case(pattern: &str, text: &str) -> bool {
    let same = |wanted: char, found: char| wanted == '?' || wanted.to_lowercase().eq(found.to_lowercase());
    fits(pattern.chars(), text.chars(), '*', same)
}

/// A pattern over event tags: `*` and `?` stay within one `/` segment, and `**` is any number of segments, even none.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TagPattern(String);

impl TagPattern {
    /// Whether the whole tag fits. Letter case counts.
    pub fn matches(&self, tag: &str) -> bool {
        fits(self.0.split('/'), tag.split('/'), "**", matches)
    }

    /// Whether some tag with these segments fits. `None` stands for a segment that can be anything.
    pub(crate) fn could_match(&self, segments: &[Option<&str>]) -> bool {
        let pattern = Vec::from_iter(self.0.split('/').map(Some));
        let same = |wanted: Option<&str>, found: Option<&str>| wanted.zip(found).is_none_or(|(a, b)| matches(a, b));
        fits(pattern.iter().copied(), segments.iter().copied(), Some("**"), same)
    }
}

impl FromStr for TagPattern {
    type Err = SyntaxError;

    fn from_str(text: &str) -> Result<Self, SyntaxError> {
        let text = text.trim();
        let problem = if text.is_empty() {
            "it is empty".to_owned()
        } else if text.len() > MAX_TAG_PATTERN {
            format!("it is longer than {MAX_TAG_PATTERN} bytes")
        } else if text.contains(|c: char| c.is_control() || c.is_whitespace()) {
            "it holds a space or a control character".to_owned()
        } else if let Some(index) = text.split('/').position(str::is_empty) {
            format!("segment {} is empty", index + 1)
        } else if let Some(index) = text.split('/').position(|segment| segment != "**" && segment.contains("**")) {
            format!("`**` must stand alone in segment {}", index + 1)
        } else {
            return Ok(Self(text.to_owned()));
        };
        Err(SyntaxError::invalid(
            "tag pattern",
            text,
            format!("{problem}; write it like `run/*/finished` or `host/**`"),
        ))
    }
}

impl fmt::Display for TagPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// Only the latest star is ever retried, because it can absorb whatever an earlier one could. That bounds the work by
/// the product of the two lengths, where full backtracking is exponential.
fn fits<T: Copy + PartialEq, I: Iterator<Item = T> + Clone>(
    mut pattern: I,
    mut text: I,
    star: T,
    same: impl Fn(T, T) -> bool,
) -> bool {
    let mut after_star = None;
    loop {
        let wanted = pattern.next();
        if wanted == Some(star) {
            after_star = Some((pattern.clone(), text.clone()));
            continue;
        }
        match (wanted, text.next()) {
            (None, None) => return true,
            (Some(wanted), Some(found)) if same(wanted, found) => continue,
            _ => {}
        }
        let Some((rest_of_pattern, rest_of_text)) = &mut after_star else { return false };
        if rest_of_text.next().is_none() {
            return false;
        }
        pattern = rest_of_pattern.clone();
        text = rest_of_text.clone();
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::syntax::{assert_refused, seeded};

    #[test]
    fn a_pattern_that_defeats_backtracking_is_answered() {
        assert!(!matches(&("*a".repeat(100) + "b"), &"a".repeat(2000)));
    }

    #[test]
    fn one_star_stays_in_a_segment_and_two_cross_any_number() {
        for (pattern, tag, expected) in [
            ("run/*/finished", "run/7/finished", true),
            ("run/*", "run/7/finished", false),
            ("run/*", "run", false),
            ("run/**", "run", true),
            ("run/**", "runner/7", false),
            ("**/fin*", "job/7/web-1/finished", true),
            ("job/**/web-?/*", "job/web-1/web-2/started", true),
        ] {
            assert_eq!(pattern.parse::<TagPattern>().unwrap().matches(tag), expected, "{pattern} {tag}");
        }
    }

    #[test]
    fn a_malformed_tag_pattern_is_refused() {
        for (text, cause) in [(" ", "empty"), ("run//x", "segment 2"), ("run**", "stand alone"), ("a b", "a space")] {
            assert_refused(text.parse::<TagPattern>(), cause);
        }
    }

    fn naive(pattern: &[char], text: &[char]) -> bool {
        match pattern {
            [] => text.is_empty(),
            ['*', rest @ ..] => (0..=text.len()).any(|skip| naive(rest, &text[skip..])),
            [wanted, rest @ ..] => {
                text.first().is_some_and(|c| *wanted == '?' || c == wanted) && naive(rest, &text[1..])
            }
        }
    }

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn matching_agrees_with_full_backtracking(pattern in "[aé*?]{0,7}", text in "[aé*]{0,8}") {
            let chars = |text: &str| text.chars().collect::<Vec<_>>();
            prop_assert_eq!(matches(&pattern, &text), naive(&chars(&pattern), &chars(&text)));
        }
    }
}
