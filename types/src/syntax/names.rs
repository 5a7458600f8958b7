//! Names of hosts, locks and other things, and the labels that hosts carry.

use std::borrow::Borrow;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use super::error::{SyntaxError, quote};

/// The longest host name, as in DNS.
pub const MAX_HOST_NAME: usize = 253;
/// The longest name of a lock, schedule, rule, user or step, and the longest label key.
pub const MAX_NAME: usize = 128;
/// The longest label value, in bytes.
const MAX_LABEL_VALUE: usize = 256;

/// The prefix that marks a fact in a target.
pub(super) const FACT_PREFIX: &str = "fact.";
/// Characters that have a meaning in a target, so that no target could name a label that held one.
const TARGET_SIGNS: &str = "!&|,()=*?";

/// A host's name, in lower case. Cheap to clone. The default is the empty name, which no host has.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
#[serde(transparent)]
pub struct HostName(Arc<str>);

impl HostName {
    /// The name as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for HostName {
    type Err = SyntaxError;

    fn from_str(text: &str) -> Result<Self, SyntaxError> {
        let text = text.trim();
        let refuse = |problem: &str| {
            let form = "use letters, digits and `-_.`, starting with a letter or digit, as in `web-1`";
            Err(SyntaxError::invalid("host name", text, format!("{problem}; {form}")))
        };
        if let Some(problem) = flaw(text, "-_.", MAX_HOST_NAME) {
            return refuse(&problem);
        }
        if !text.starts_with(|c: char| c.is_ascii_alphanumeric()) {
            return refuse("it starts with a sign");
        }
        if text.eq_ignore_ascii_case("all") {
            return refuse("`all` is reserved for the target that means every host");
        }
        Ok(Self(text.to_ascii_lowercase().into()))
    }
}

impl Borrow<str> for HostName {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for HostName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl fmt::Debug for HostName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.0, f)
    }
}

/// Checks the name of a schedule, rule, user or step, exactly as given. `what` is that noun, for the message.
pub fn check_name(what: &str, text: &str) -> Result<(), SyntaxError> {
    check(what, text, "-_.", "nightly-backup")
}

/// Checks a name that refers to a user, who may be one that signs in.
pub fn check_user_name(what: &str, text: &str) -> Result<(), SyntaxError> {
    check(what, text, "-_.@", "ann")
}

/// Whether this is the name of a user who signs in with an issuer. [`check_name`] refuses those, so no admin adds one.
pub fn is_login_name(user: &str) -> bool {
    user.contains('@')
}

/// Checks the name of a lock, exactly as given. It may also hold `/` and `@`.
pub fn check_lock_name(text: &str) -> Result<(), SyntaxError> {
    check("lock", text, "-_./@", "repo/main")
}

fn check(what: &str, text: &str, signs: &str, example: &str) -> Result<(), SyntaxError> {
    // Names become segments of tags and paths, where `.` and `..` mean something else.
    let only_dots = || text.chars().all(|c| c == '.').then(|| "it is only dots".to_owned());
    let Some(problem) = flaw(text, signs, MAX_NAME).or_else(only_dots) else { return Ok(()) };
    let what = format!("{} name", what.trim_end_matches(" name"));
    Err(SyntaxError::invalid(&what, text, format!("{problem}; use letters, digits and `{signs}`, as in `{example}`")))
}

/// Parses `KEY=VALUE` as [`check_label`] does.
pub fn parse_label(text: &str) -> Result<(String, String), SyntaxError> {
    match text.split_once('=') {
        Some((key, value)) => check_label(key, value),
        None => Err(SyntaxError::invalid("label", text, "it has no `=`; write KEY=VALUE, as in `role=web`")),
    }
}

/// Checks a label and returns the form to store: both parts trimmed, and the key in lower case.
pub fn check_label(key: &str, value: &str) -> Result<(String, String), SyntaxError> {
    let (key, value) = (key.trim().to_ascii_lowercase(), value.trim());
    let problem = if let Some(problem) = key_flaw(&key) {
        problem
    } else if key.starts_with(FACT_PREFIX) {
        format!("keys that start with `{FACT_PREFIX}` are for the facts that hosts report")
    } else if let Some(problem) = value_flaw(value, TARGET_SIGNS) {
        problem
    } else {
        return Ok((key, value.to_owned()));
    };
    let form = "write KEY=VALUE, as in `role=web`";
    Err(SyntaxError::invalid("label", &format!("{key}={value}"), format!("{problem}; {form}")))
}

pub(super) fn key_flaw(key: &str) -> Option<String> {
    flaw(key, "-_./", MAX_NAME).map(|problem| format!("a key is letters, digits and `-_./`, but {problem}"))
}

pub(super) fn value_flaw(value: &str, forbidden: &str) -> Option<String> {
    if value.is_empty() {
        return Some("the value is empty".to_owned());
    }
    if value.len() > MAX_LABEL_VALUE {
        return Some(format!("the value is longer than {MAX_LABEL_VALUE} bytes"));
    }
    let bad = value.chars().find(|&c| c.is_control() || forbidden.contains(c))?;
    Some(format!("the value may not hold {}", quote(&bad.to_string())))
}

/// What keeps `text` from being 1 to `limit` ASCII letters, digits and `signs`.
pub(super) fn flaw(text: &str, signs: &str, limit: usize) -> Option<String> {
    if text.is_empty() {
        return Some("it is empty".to_owned());
    }
    // Everything before the first bad character is ASCII, so its offset is also its position.
    if let Some((at, bad)) = text.char_indices().find(|&(_, c)| !c.is_ascii_alphanumeric() && !signs.contains(c)) {
        return Some(format!("it has {} at character {}", quote(&bad.to_string()), at + 1));
    }
    (text.len() > limit).then(|| format!("it is longer than {limit} characters"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::syntax::assert_refused;

    #[test]
    fn a_host_name_is_trimmed_lower_cased_and_serialised_as_a_string() {
        let name: HostName = " Web-1.Example_org\r\n".parse().unwrap();
        assert_eq!(serde_json::to_string(&name).unwrap(), r#""web-1.example_org""#);
        assert!(std::collections::HashSet::from([name]).contains("web-1.example_org"));
    }

    #[test]
    fn a_bad_host_name_is_refused_with_its_cause() {
        assert!("a".repeat(MAX_HOST_NAME).parse::<HostName>().is_ok());
        assert_refused("a".repeat(MAX_HOST_NAME + 1).parse::<HostName>(), "longer than 253");
        for (text, cause) in [("", "empty"), ("ALL", "reserved"), ("-x", "a sign"), ("a/b", "`/` at character 2")] {
            assert_refused(text.parse::<HostName>(), cause);
        }
    }

    #[test]
    fn only_a_lock_name_may_hold_a_slash_or_an_at_sign() {
        assert_eq!(check_lock_name("repo/main@db-1"), Ok(()));
        assert_eq!(check_name("rule", "Record_syslog.2"), Ok(()));
        assert_refused(check_name("rule", "repo/main"), "invalid rule name `repo/main`");
        assert_refused(check_name("user", ".."), "only dots");
        assert_refused(check_lock_name("repo:2"), "`:` at character 5");
        assert_refused(check_lock_name(&"a".repeat(MAX_NAME + 1)), "longer than 128");
    }

    #[test]
    fn a_label_has_a_lower_case_key_and_nothing_that_a_target_could_not_name() {
        assert_eq!(parse_label(" Site = New York "), Ok(("site".into(), "New York".into())));
        for (text, cause) in [
            ("role", "no `=`"),
            ("=web", "it is empty"),
            ("role=", "value is empty"),
            ("Fact.os=debian", "facts that hosts report"),
            ("role=web,db", "may not hold `,`"),
            ("role=w*", "may not hold `*`"),
            ("ro!le=web", "`!` at character 3"),
        ] {
            assert_refused(parse_label(text), cause);
        }
    }
}
