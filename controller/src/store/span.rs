//! Ranges of keys.

/// The keys from `start` up to but not including `end`, in byte order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Span {
    pub start: String,
    pub end: String,
}

impl Span {
    /// The keys that begin with `prefix`.
    pub fn prefix(prefix: &str) -> Self {
        let mut end = prefix.trim_end_matches(char::MAX).to_owned();
        // UTF-8 sorts as its characters do, so the last one's successor bounds the prefix.
        let successor = end.pop().and_then(|last| (last..=char::MAX).nth(1));
        end.push(successor.unwrap_or(char::MAX));
        Self { start: prefix.into(), end }
    }

    /// One key.
    pub fn key(key: &str) -> Self {
        Self { start: key.into(), end: format!("{key}\0") }
    }

    /// What is left of this span after `key`.
    pub fn after(&self, key: &str) -> Self {
        Self { start: format!("{key}\0").max(self.start.clone()), end: self.end.clone() }
    }

    /// Whether `key` is in it.
    pub fn contains(&self, key: &str) -> bool {
        (self.start.as_str()..self.end.as_str()).contains(&key)
    }

    /// Whether no key can be in it. No key is empty, so the least is a NUL.
    pub fn is_empty(&self) -> bool {
        self.start.as_str().max("\0") >= self.end.as_str()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_holds_exactly_the_keys_that_begin_with_it() {
        let keys = ["a", "a/", "a/\u{10ffff}x", "a0", "a\u{7f}z", "a\u{80}", "\u{d7ff}z", "\u{e000}", "b"];
        for prefix in ["", "a", "a/", "a/\u{10ffff}", "a\u{7f}", "\u{d7ff}"] {
            for key in keys {
                assert_eq!(Span::prefix(prefix).contains(key), key.starts_with(prefix), "{prefix:?} {key:?}");
            }
        }
    }

    #[test]
    fn what_comes_after_a_key_never_widens_the_span() {
        assert_eq!(Span::prefix("b").after("a"), Span::prefix("b"));
        assert!(Span::key("a").after("a").is_empty());
    }
}
