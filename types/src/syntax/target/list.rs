//! Files of host names, and their expansion where a target says `@FILE`.

use std::collections::HashSet;

use super::MAX_TARGET_TEXT;
use super::parse::{OPERATORS, split_term};
use crate::syntax::error::{SyntaxError, escape, quote};
use crate::syntax::names::HostName;

/// The largest file of names.
pub const MAX_LIST_BYTES: usize = 16 << 20;

/// Replaces each `@FILE` term of a target by a union of its names, in parentheses. The path runs to the next operator,
/// unless the whole target names a file, such as `@hosts (copy).txt`. `read` returns a file's bytes, or why it cannot.
pub fn expand_lists(text: &str, mut read: impl FnMut(&str) -> Result<Vec<u8>, String>) -> Result<String, SyntaxError> {
    let mut expanded = String::new();
    let lone = text.trim().strip_prefix('@').is_some_and(|path| path.contains(OPERATORS) && read(path.trim()).is_ok());
    let terms = if lone { vec![(text, "")] } else { text.split_inclusive(OPERATORS).map(split_term).collect() };
    for (term, operator) in terms {
        match term.trim().strip_prefix('@').map(str::trim) {
            None => expanded += term,
            Some("") => return Err(SyntaxError::invalid("target", text, "`@` needs a file, as in `@hosts.txt`")),
            Some(path) => {
                let refuse = |problem| SyntaxError::new(format!("host list {}: {problem}", quote(path)));
                let bytes = read(path).map_err(|reason| refuse(format!("cannot read it: {}", escape(&reason))))?;
                let names = names_from_list(&bytes).map_err(|error| refuse(error.to_string()))?;
                expanded += &format!("({})", names.iter().map(HostName::as_str).collect::<Vec<_>>().join(","));
            }
        }
        expanded += operator;
        if expanded.len() > MAX_TARGET_TEXT {
            let problem =
                format!("it comes to more than {MAX_TARGET_TEXT} bytes; give those hosts a label and name that");
            return Err(SyntaxError::invalid("target", text, problem));
        }
    }
    Ok(expanded)
}

/// Reads host names, in order and without repeats, from UTF-8 or from UTF-16 with a byte order mark.
///
/// Line ends, commas and spaces separate names, `#` starts a comment, and quotes around a name are dropped.
pub fn names_from_list(bytes: &[u8]) -> Result<Vec<HostName>, SyntaxError> {
    if bytes.len() > MAX_LIST_BYTES {
        return Err(SyntaxError::new(format!("the list is larger than {MAX_LIST_BYTES} bytes")));
    }
    let text = decode(bytes)?.replace("\r\n", "\n");
    let (mut names, mut seen) = (Vec::new(), HashSet::new());
    for (line, number) in text.split(['\n', '\r']).zip(1..) {
        let content = line.split('#').next().unwrap_or_default();
        // Files that were joined with `cat` have byte order marks in the middle too.
        let words = content.split(|c: char| c.is_whitespace() || c == ',' || c == '\u{feff}');
        for word in words.map(|word| word.trim_matches(['"', '\'', '“', '”', '‘', '’'])).filter(|w| !w.is_empty())
        {
            let name: HostName = word.parse().map_err(|error| SyntaxError::new(format!("line {number}: {error}")))?;
            if seen.insert(name.clone()) {
                names.push(name);
            }
        }
    }
    if names.is_empty() {
        return Err(SyntaxError::new("the list names no host; put one name on each line".to_owned()));
    }
    Ok(names)
}

/// Decoding is lossy: a stray byte does no harm in a comment, and in a name it is refused with its line.
fn decode(bytes: &[u8]) -> Result<String, SyntaxError> {
    let (body, unit): (_, fn([u8; 2]) -> u16) = match bytes {
        [0xff, 0xfe, body @ ..] => (body, u16::from_le_bytes),
        [0xfe, 0xff, body @ ..] => (body, u16::from_be_bytes),
        _ if bytes.contains(&0) => return Err(SyntaxError::new("the list is not text; save it as UTF-8".to_owned())),
        _ => return Ok(String::from_utf8_lossy(bytes).into_owned()),
    };
    match body.as_chunks::<2>() {
        (pairs, []) => Ok(String::from_utf16_lossy(&pairs.iter().copied().map(unit).collect::<Vec<_>>())),
        _ => Err(SyntaxError::new("the list is UTF-16 that was cut short; save it again".to_owned())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::syntax::assert_refused;

    #[test]
    fn a_list_is_read_however_it_was_saved() {
        let text = "\u{feff}# café\r\nWeb-1 \r\n\r\n\"web-2\", 'db-1'\tweb-1 # again\rdb-2";
        let utf16 = |unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect::<Vec<u8>>();
        let latin1 = b"# caf\xe9\nweb-1 web-2 db-1 db-2\n".to_vec();
        for bytes in [text.as_bytes().to_vec(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes), latin1] {
            let names = names_from_list(&bytes).unwrap();
            assert_eq!(names.iter().map(HostName::as_str).collect::<Vec<_>>(), ["web-1", "web-2", "db-1", "db-2"]);
        }
    }

    #[test]
    fn a_list_cannot_be_empty_or_hold_anything_but_names() {
        assert_refused(names_from_list(b"a\r\n\r\nweb-*\r\n"), "line 3: invalid host name `web-*`");
        assert_refused(names_from_list(b"a\nall\n"), "line 2");
        assert_refused(names_from_list(b"# none\n\n"), "names no host");
        assert_refused(names_from_list(b"a\0b\0"), "save it as UTF-8");
        assert_refused(names_from_list(b"\xff\xfea\0b"), "cut short");
    }

    #[test]
    fn only_a_term_that_starts_with_an_at_sign_is_expanded() {
        let read = |path: &str| match path {
            "my hosts.txt" => Ok(b"a\nb\n".to_vec()),
            "empty" => Ok(Vec::new()),
            "huge" => Ok((0..6000).flat_map(|n| format!("{n:0200}\n").into_bytes()).collect()),
            _ => Err("no such file".to_owned()),
        };
        assert_eq!(expand_lists("owner=x@y&! @my hosts.txt |c", read).unwrap(), "owner=x@y&!(a,b)|c");
        assert_refused(expand_lists("all&!@empty", read), "host list `empty`: the list names no host");
        assert_refused(expand_lists("@gone", read), "host list `gone`: cannot read it: no such file");
        assert_refused(expand_lists("a,@", read), "needs a file");
        assert_refused(expand_lists("@huge", read), "more than 1048576 bytes");
    }
}
