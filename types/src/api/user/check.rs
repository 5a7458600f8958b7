//! What is refused in a user's limits.

use super::{Role, UserSpec};
use crate::Refusal;
use crate::admission::{clipped, ensure};
use crate::limits::{MAX_DURATION, MAX_LIMIT_BYTES, MAX_LIMIT_ENTRIES};
use crate::syntax::{TagPattern, Target, check_name};

impl UserSpec {
    /// Checks it, and trims its texts. An entry that is blank is an error, since dropping it could lift a limit.
    #[doc(hidden)]
    pub fn checked(mut self) -> Result<UserSpec, Refusal> {
        if !self.hosts.is_empty() {
            self.hosts = parse_host_limit(&self.hosts)?.to_string();
        }
        let bytes = self.hosts.len() + self.run_as.iter().chain(&self.tags).map(String::len).sum::<usize>();
        ensure(bytes <= MAX_LIMIT_BYTES && self.run_as.len().max(self.tags.len()) <= MAX_LIMIT_ENTRIES, || {
            format!("a user may have {MAX_LIMIT_ENTRIES} accounts, as many tags, and {MAX_LIMIT_BYTES} bytes of limits")
        })?;
        for account in &mut self.run_as {
            *account = account.trim().to_owned();
            let plain = !account.is_empty() && !account.contains(|c: char| c.is_control() || "{}*?".contains(c));
            ensure(plain, || format!("--run-as {:?} is not the name of an account", clipped(account, 60)))?;
        }
        for tag in &mut self.tags {
            *tag = tag.trim().parse::<TagPattern>()?.to_string();
        }
        ensure(self.groups.len() <= MAX_LIMIT_ENTRIES, || format!("a user may be in {MAX_LIMIT_ENTRIES} groups"))?;
        for group in &mut self.groups {
            let name = group.trim().to_ascii_lowercase();
            *group = name.strip_prefix("group/").unwrap_or(&name).to_owned();
            check_name("group", group)?;
        }
        self.groups.sort();
        self.groups.dedup();
        ensure(!self.own_runs || self.role == Role::Viewer, || "--own-runs is for a viewer; use --role viewer".into())?;
        ensure(self.role != Role::Admin || bytes == 0, || {
            "an admin could lift its own limits, so it takes no --hosts, --run-as or --tags; use --role operator".into()
        })?;
        ensure(self.ttl.is_none_or(|ttl| ttl.as_secs() > 0 && ttl <= MAX_DURATION), || {
            "--ttl must be from a second to ten years, such as 1h".into()
        })?;
        Ok(self)
    }
}

/// Parses the `--hosts` of a user or a secret.
pub fn parse_host_limit(text: &str) -> Result<Target, Refusal> {
    let target: Target = text.parse()?;
    ensure(!target.uses_facts(), || {
        "--hosts cannot use a fact, because a host reports those itself; use names and labels".into()
    })?;
    Ok(target)
}
