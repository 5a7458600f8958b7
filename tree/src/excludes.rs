//! Patterns of paths that are neither sent nor removed.

use leasehand_types::syntax::glob;

use crate::{Error, Result};

const MAX_PATTERNS: usize = 1_000;
const MAX_PATTERN_BYTES: usize = 1_024;

#[derive(Default)]
pub struct Excludes(Vec<Pattern>);

struct Pattern {
    /// Matched against the whole path. `**` is any number of names.
    segments: Vec<String>,
    directories_only: bool,
}

impl Excludes {
    pub fn new<'a>(patterns: impl IntoIterator<Item = &'a String>) -> Result<Excludes> {
        let distinct: std::collections::BTreeSet<_> = patterns.into_iter().collect();
        if let Some(extra) = distinct.iter().nth(MAX_PATTERNS) {
            return Err(Error::Pattern { pattern: extra.to_string(), problem: "is past the limit of 1000 patterns" });
        }
        distinct.into_iter().map(|text| Pattern::parse(text)).collect::<Result<_>>().map(Excludes)
    }

    /// `path` counts from the top of the tree. Callers stop at an excluded directory, so its contents never get here.
    pub(crate) fn matches(&self, path: &[u8], is_directory: bool) -> bool {
        if self.0.is_empty() {
            return false;
        }
        let path = String::from_utf8_lossy(path);
        let names: Vec<_> = path.split('/').collect();
        self.0.iter().any(|pattern| (is_directory || !pattern.directories_only) && pattern.matches(&names))
    }
}

impl Pattern {
    /// Syntax that other tools have and this lacks is refused, since a pattern that matched nothing would let
    /// `delete` remove what it was meant to protect.
    fn parse(text: &str) -> Result<Pattern> {
        let refuse = |problem| Err(Error::Pattern { pattern: text.into(), problem });
        let body = text.trim_end_matches('/');
        let mut segments: Vec<_> = body.split('/').filter(|part| !["", "."].contains(part)).map(String::from).collect();
        if text.len() > MAX_PATTERN_BYTES {
            return refuse("is longer than the limit of 1024 bytes");
        } else if segments.is_empty() || segments.iter().any(|part| part == "..") {
            return refuse("names nothing inside the tree; write it like `*.log`, `cache/` or `/etc/local.conf`");
        } else if text.trim() != text {
            return refuse("begins or ends with a space; remove it, or write `?` for it");
        } else if text.starts_with('!') || text.contains(['[', '\\']) {
            return refuse("uses `!`, `[` or `\\`, but only `*`, `?` and `**` are known; write `?` for that character");
        } else if segments.iter().any(|part| part != "**" && part.contains("**")) {
            return refuse("has a `**` that does not stand alone; write it like `logs/**/*.gz`");
        }
        if !body.contains('/') {
            segments.insert(0, "**".into());
        }
        Ok(Pattern { segments, directories_only: text.ends_with('/') })
    }

    fn matches(&self, names: &[&str]) -> bool {
        // Whether the segments so far can take exactly that many names.
        let mut taken = vec![false; names.len() + 1];
        taken[0] = true;
        for segment in &self.segments {
            if segment == "**" {
                (1..taken.len()).for_each(|count| taken[count] |= taken[count - 1]);
            } else {
                for count in (1..taken.len()).rev() {
                    taken[count] = taken[count - 1] && glob::matches(segment, names[count - 1]);
                }
                taken[0] = false;
            }
        }
        taken[names.len()]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bare_name_matches_at_any_depth_and_a_slash_anchors() {
        for (pattern, path, is_directory, expected) in [
            ("*.log", "a/b/x.log", false, true),
            ("*.log", "x.log.1", false, false),
            ("cache/", "a/cache", true, true),
            ("cache/", "a/cache", false, false),
            ("/top", "top", false, true),
            ("./top", "a/top", false, false),
            ("a/*.c", "a/x.c", false, true),
            ("a/*.c", "a/b/x.c", false, false),
            ("a/*.c", "b/a/x.c", false, false),
            ("a/**/?.c", "a/x.c", false, true),
            ("a/**/?.c", "a/b/c/x.c", false, true),
        ] {
            let excludes = Excludes::new([&pattern.to_owned()]).unwrap();
            assert_eq!(excludes.matches(path.as_bytes(), is_directory), expected, "{pattern} on {path}");
        }
    }

    #[test]
    fn a_pattern_that_would_silently_match_nothing_is_refused() {
        for pattern in ["", "/", "../x", "*.[ch]", "!keep", "a**b", "x ", r"a\*"] {
            assert!(Excludes::new([&pattern.to_owned()]).is_err(), "{pattern:?}");
        }
    }
}
