//! The host's own variables in /etc/environment, which pam_env gives to a login.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::host_file::{self, Mistake};

const PATH: &str = "/etc/environment";
/// Linux refuses to start a program with a longer variable, so no line of the file can keep a job from starting.
const MAX_BYTES: usize = (128 << 10) - 1;

type Variable = (OsString, OsString);

/// The variables, in the file's order.
pub fn read() -> impl Iterator<Item = Variable> {
    parse(&host_file::read(Path::new(PATH), MAX_BYTES)).into_iter().flatten()
}

pub fn warn_of_mistakes() {
    let lines = parse(&host_file::read(Path::new(PATH), MAX_BYTES));
    host_file::warn(Path::new(PATH), MAX_BYTES, lines.into_iter().filter_map(Result::err));
}

fn parse(text: &[u8]) -> Vec<Result<Variable, Mistake>> {
    let mut lines = text.split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii_end).zip(1..);
    let mut parsed = Vec::new();
    while let Some((first, line)) = lines.next() {
        let mut whole = first.trim_ascii_start().to_vec();
        if whole.is_empty() || whole.starts_with(b"#") {
            continue;
        }
        while whole.pop_if(|last| *last == b'\\').is_some()
            && let Some((next, _)) = lines.next()
        {
            whole.extend(next);
        }
        let mistake = |problem: &str| Err(Mistake { line, problem: problem.into() });
        parsed.push(match assignment(&whole) {
            None => mistake("it is not NAME=value"),
            Some((name, _)) if name.as_bytes().starts_with(b"LEASEHAND_") => {
                mistake("variables that start with LEASEHAND_ are Leasehand's own")
            }
            Some(variable) => Ok(variable),
        });
    }
    parsed
}

/// The file is no shell script: `$NAME` stays as it is, and only quotes around the whole value are taken off.
fn assignment(line: &[u8]) -> Option<Variable> {
    let line = line.strip_prefix(b"export ").unwrap_or(line);
    let equals = line.iter().position(|byte| *byte == b'=')?;
    let (name, rest) = (line[..equals].trim_ascii(), line[equals + 1..].trim_ascii());
    let value = quoted(rest).or_else(|| rest.split(|byte| *byte == b'#').next().map(<[u8]>::trim_ascii_end))?;
    let is_name = !name.is_empty() && name.iter().all(|byte| byte.is_ascii_alphanumeric() || *byte == b'_');
    let os = |bytes| std::ffi::OsStr::from_bytes(bytes).to_owned();
    (is_name && !value.contains(&0)).then(|| (os(name), os(value)))
}

/// What stands between the opening quote and the first like one that nothing but a comment follows.
fn quoted(text: &[u8]) -> Option<&[u8]> {
    let [quote @ (b'"' | b'\''), inner @ ..] = text else { return None };
    let closes = |at: &usize| inner[*at] == *quote && matches!(inner[at + 1..].trim_ascii_start(), [] | [b'#', ..]);
    (0..inner.len()).find(closes).map(|end| &inner[..end])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_read_as_people_write_them_and_never_expanded() {
        for (text, value) in [
            ("A=plain", "plain"),
            ("  export A = two words \r\n", "two words"),
            ("A=\"/bin:$PATH\" # note", "/bin:$PATH"),
            ("A='say \"hi\" # twice'", "say \"hi\" # twice"),
            ("A=\"-Dname=\"x\"\"", "-Dname=\"x\""),
            ("A=b=c # note", "b=c"),
            ("# A=old\n\nA=one,\\\r\ntwo", "one,two"),
            ("A=", ""),
        ] {
            assert_eq!(parse(text.as_bytes()), [Ok(("A".into(), value.into()))], "{text:?}");
        }
    }

    #[test]
    fn no_variable_of_leasehands_own_can_be_set() {
        let parsed = parse(b"LEASEHAND_ITEM=1\nexport LEASEHAND_DIR = /x\nMY_LEASEHAND_ITEM=1\n");
        assert_eq!(Vec::from_iter(parsed.iter().map(Result::is_ok)), [false, false, true]);
    }

    #[test]
    fn a_line_that_is_no_assignment_is_named_and_spoils_no_other() {
        let parsed = parse(b"source /etc/x\nA B=1\nC=\0\nD=caf\xe9\n");
        assert_eq!(Vec::from_iter(parsed.iter().filter_map(|line| Some(line.as_ref().err()?.line))), [1, 2, 3]);
        assert_eq!(parsed[3].as_ref().unwrap().1.as_bytes(), b"caf\xe9");
    }
}
