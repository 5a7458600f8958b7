//! Replaces the values of an attempt's secrets in a stream of bytes, however that is cut into pieces.
//!
//! This is Aho and Corasick's automaton, so the time is linear in the output whatever the values are. It is written
//! out because a stream needs what no library tells: how many of the last bytes may yet turn out to begin a match.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use leasehand_model::limits::MIN_SECRET_BYTES;

const MARK: &[u8] = b"***";
/// The empty prefix. It is nobody's child or sibling, so there it means none.
const ROOT: u32 = 0;

/// What to hide. Clones are cheap.
#[derive(Clone, Default)]
pub struct Mask(Option<Arc<Trie>>);

struct Trie {
    nodes: Vec<Node>,
    /// The root's children by byte, since most bytes are looked up there.
    first: [u32; 256],
}

/// A prefix of some pattern.
#[derive(Clone, Copy, Default)]
struct Node {
    byte: u8,
    child: u32,
    sibling: u32,
    /// The node of its longest proper suffix.
    fallback: u32,
    /// The length of the longest pattern that it ends with.
    matched: u32,
    /// The length of its longest suffix that more bytes could make into a pattern.
    undecided: u32,
}

/// Masks one stream. Offsets count the bytes that came in.
pub struct Masker {
    trie: Arc<Trie>,
    state: u32,
    /// The bytes from `passed` on, which have been neither let through nor replaced.
    held: Vec<u8>,
    passed: u64,
    /// The matches that have not been replaced yet, in order. Those that overlap are one.
    matches: VecDeque<Range<u64>>,
    out: Vec<u8>,
}

impl Mask {
    /// Hides each value, and each long enough line of one, since programs indent lines and change their ends.
    pub fn of<'a>(values: impl IntoIterator<Item = &'a [u8]>) -> Mask {
        let with_lines = |value: &'a [u8]| value.split(|byte| matches!(byte, b'\n' | b'\r')).chain([value]);
        let patterns = values.into_iter().flat_map(with_lines).map(<[u8]>::trim_ascii);
        let patterns = Vec::from_iter(patterns.filter(|pattern| pattern.len() >= MIN_SECRET_BYTES));
        Mask((!patterns.is_empty()).then(|| Arc::new(Trie::new(&patterns))))
    }

    /// None if there is nothing to hide.
    pub fn stream(&self) -> Option<Masker> {
        let trie = self.0.clone()?;
        Some(Masker { trie, state: ROOT, held: Vec::new(), passed: 0, matches: VecDeque::new(), out: Vec::new() })
    }

    /// Masks bytes that are all there.
    pub fn apply(&self, bytes: &[u8]) -> Vec<u8> {
        let Some(mut masker) = self.stream() else { return bytes.to_vec() };
        let mut masked = masker.push(bytes).to_vec();
        masked.extend(masker.finish());
        masked
    }
}

impl Masker {
    /// Returns what is safe to show. Bytes that may begin a value are held back for however long the rest takes.
    pub fn push(&mut self, bytes: &[u8]) -> &[u8] {
        let mut end = self.passed + self.held.len() as u64;
        for &byte in bytes {
            end += 1;
            self.state = self.trie.step(self.state, byte);
            let length = self.trie.nodes[self.state as usize].matched;
            if length > 0 {
                let mut start = end - u64::from(length);
                while let Some(earlier) = self.matches.pop_back_if(|earlier| earlier.end > start) {
                    start = start.min(earlier.start);
                }
                self.matches.push_back(start..end);
            }
        }
        self.held.extend_from_slice(bytes);
        self.release(end - u64::from(self.trie.nodes[self.state as usize].undecided));
        &self.out
    }

    /// Returns what was held back, now that nothing can complete it.
    pub fn finish(mut self) -> Vec<u8> {
        self.release(self.passed + self.held.len() as u64);
        self.out
    }

    /// No match that is still to be found starts before `decided`.
    fn release(&mut self, decided: u64) {
        self.out.clear();
        let base = self.passed;
        let index = |offset: u64| (offset - base) as usize;
        while let Some(found) = self.matches.pop_front_if(|found| found.start < decided) {
            // Otherwise it only lengthens a match whose mark has gone out.
            if found.start >= self.passed {
                self.out.extend_from_slice(&self.held[index(self.passed)..index(found.start)]);
                self.out.extend_from_slice(MARK);
            }
            self.passed = found.end;
        }
        if self.passed < decided {
            self.out.extend_from_slice(&self.held[index(self.passed)..index(decided)]);
            self.passed = decided;
        }
        self.held.drain(..index(self.passed));
    }
}

impl Trie {
    fn new(patterns: &[&[u8]]) -> Trie {
        let mut trie = Trie { nodes: vec![Node::default()], first: [ROOT; 256] };
        for pattern in patterns {
            let last = pattern.iter().fold(ROOT, |node, &byte| trie.grow(node, byte));
            trie.nodes[last as usize].matched = pattern.len() as u32;
        }
        // Breadth first, so that each node's suffixes are complete before it is.
        let mut queue = VecDeque::from([(ROOT, 0)]);
        while let Some((parent, depth)) = queue.pop_front() {
            let mut at = trie.nodes[parent as usize].child;
            while at != ROOT {
                let byte = trie.nodes[at as usize].byte;
                let fallback =
                    if parent == ROOT { ROOT } else { trie.step(trie.nodes[parent as usize].fallback, byte) };
                let suffix = trie.nodes[fallback as usize];
                let node = &mut trie.nodes[at as usize];
                node.fallback = fallback;
                node.matched = node.matched.max(suffix.matched);
                node.undecided = if node.child == ROOT { suffix.undecided } else { depth + 1 };
                queue.push_back((at, depth + 1));
                at = node.sibling;
            }
        }
        trie
    }

    fn grow(&mut self, parent: u32, byte: u8) -> u32 {
        let mut at = self.child(parent, byte);
        if at == ROOT {
            at = self.nodes.len() as u32;
            let sibling = std::mem::replace(&mut self.nodes[parent as usize].child, at);
            self.nodes.push(Node { byte, sibling, ..Node::default() });
            if parent == ROOT {
                self.first[byte as usize] = at;
            }
        }
        at
    }

    fn step(&self, mut node: u32, byte: u8) -> u32 {
        loop {
            match self.child(node, byte) {
                ROOT if node != ROOT => node = self.nodes[node as usize].fallback,
                next => return next,
            }
        }
    }

    fn child(&self, parent: u32, byte: u8) -> u32 {
        if parent == ROOT {
            return self.first[byte as usize];
        }
        let mut at = self.nodes[parent as usize].child;
        while at != ROOT && self.nodes[at as usize].byte != byte {
            at = self.nodes[at as usize].sibling;
        }
        at
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mask(values: &[&str]) -> Mask {
        Mask::of(values.iter().map(|value| value.as_bytes()))
    }

    fn masked(values: &[&str], text: &str) -> String {
        String::from_utf8(mask(values).apply(text.as_bytes())).unwrap()
    }

    #[test]
    fn values_that_overlap_nest_or_repeat_leave_nothing_of_each_other() {
        assert_eq!(masked(&["abcdef", "defghi"], "<abcdefghi> <abcdef> <abcde>"), "<***> <***> <abcde>");
        assert_eq!(masked(&["pass", "my-password"], "my-password, my-passport"), "***, my-***port");
        assert_eq!(masked(&["hunter2"], "hunter2hunter2 hunhunter2"), "****** hun***");
    }

    #[test]
    fn each_long_enough_line_of_a_value_is_masked_by_itself() {
        let value = "{\r\n  \"key\": \"k-123\",\r\n  line two\r\n}\n";
        assert_eq!(masked(&[value], value), "***\n");
        assert_eq!(masked(&[value], "> {\n> \"key\": \"k-123\",\n> line two\n> }\n"), "> {\n> ***\n> ***\n> }\n");
    }

    #[test]
    fn only_what_may_begin_a_value_is_held_back() {
        let mut masker = mask(&["hunter2"]).stream().unwrap();
        assert_eq!(masker.push(b"a hun"), b"a ");
        assert_eq!(masker.push(b"gry hunter"), b"hungry ");
        assert_eq!(masker.push(b"2"), b"***");
        assert_eq!(masker.push(b" hunt"), b" ");
        assert_eq!(masker.finish(), b"hunt");
        assert!(mask(&[]).stream().is_none());
    }

    #[test]
    fn an_endless_match_is_not_kept_in_memory() {
        let mut masker = mask(&["aaaa"]).stream().unwrap();
        let shown: usize = (0..100).map(|_| masker.push(&[b'a'; 1000]).len()).sum();
        assert!(shown == MARK.len() && masker.held.len() < 4 && masker.matches.is_empty());
    }

    /// Tries every position by itself, with no automaton and no stream.
    fn slowly(values: &[&str], text: &str) -> Vec<u8> {
        let (mut out, mut covered) = (Vec::new(), 0);
        for (at, byte) in text.bytes().enumerate() {
            let longest = values.iter().filter(|value| text[at..].starts_with(**value)).map(|value| value.len()).max();
            if at >= covered {
                out.extend(if longest.is_some() { MARK.to_vec() } else { vec![byte] });
            }
            covered = covered.max(at + longest.unwrap_or(0));
        }
        out
    }

    #[test]
    fn every_short_text_is_masked_alike_however_it_is_cut() {
        for values in [&["aaaa"][..], &["abab", "babb"], &["abba", "aabbab", "bbabaa"], &["aaab", "baaaba", "abaa"]] {
            let mask = mask(values);
            for bits in 0..1 << 11 {
                let text = String::from_iter((0..11).map(|place| if bits >> place & 1 == 0 { 'a' } else { 'b' }));
                let expected = slowly(values, &text);
                for size in 1..=text.len() {
                    let (mut masker, mut out) = (mask.stream().unwrap(), Vec::new());
                    text.as_bytes().chunks(size).for_each(|piece| out.extend_from_slice(masker.push(piece)));
                    out.extend(masker.finish());
                    assert_eq!(out, expected, "{values:?} in {text}, {size} bytes at a time");
                }
            }
        }
    }
}
