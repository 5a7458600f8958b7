//! The resource limits in limits.conf(5), which pam_limits gives to a login.
//!
//! A static binary cannot load PAM's modules, so the files are read here. They are read for each job, in its own
//! process, so an edit holds from the next job on and nothing stays behind in a supervisor.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use rustix::process::{Resource, Rlimit};

use super::account::Account;
use super::host_file::{self, Mistake};
use crate::users;

const MAIN_FILE: &str = "/etc/security/limits.conf";
const DROP_INS: &str = "/etc/security/limits.d";
const MAX_FILE_BYTES: usize = 1 << 20;
const UNLIMITED: u64 = u64::MAX;

/// Each item's name, with how many of the kernel's units make one of the file's.
const RESOURCES: [(&str, Resource, u64); 15] = [
    ("as", Resource::As, 1024),
    ("core", Resource::Core, 1024),
    ("cpu", Resource::Cpu, 60),
    ("data", Resource::Data, 1024),
    ("fsize", Resource::Fsize, 1024),
    ("locks", Resource::Locks, 1),
    ("memlock", Resource::Memlock, 1024),
    ("msgqueue", Resource::Msgqueue, 1),
    ("nice", Resource::Nice, 1),
    ("nofile", Resource::Nofile, 1),
    ("nproc", Resource::Nproc, 1),
    ("rss", Resource::Rss, 1024),
    ("rtprio", Resource::Rtprio, 1),
    ("sigpending", Resource::Sigpending, 1),
    ("stack", Resource::Stack, 1024),
];

/// One line of a file.
#[derive(Debug, PartialEq)]
struct Rule {
    domain: Domain,
    setting: Setting,
}

#[derive(Debug, PartialEq)]
enum Domain {
    Everyone,
    User(String),
    Uids(RangeInclusive<u32>),
    Group(String),
    /// `@:GID`, which any of the user's groups can match.
    Gid(u32),
    /// `@MIN:MAX`, which only the user's primary group can match.
    PrimaryGids(RangeInclusive<u32>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Setting {
    Limit {
        resource: Resource,
        soft: Option<u64>,
        hard: Option<u64>,
    },
    Priority(i32),
    NoNewPrivileges(bool),
    /// A line of only a domain and `-`, after which no line of any file applies to it.
    Exempt,
}

/// Whose job it is.
struct Subject<'a> {
    name: &'a str,
    uid: u32,
    gid: u32,
    groups: Vec<u32>,
}

/// What the rules come to for one user. Whatever they do not name is absent, and stays as the job inherits it.
#[derive(Debug, Default, PartialEq)]
struct Limits {
    /// Each with its soft and its hard limit.
    resources: Vec<(Resource, Option<u64>, Option<u64>)>,
    priority: Option<i32>,
    no_new_privileges: bool,
}

/// Gives this process the account's limits. It must have joined the account's groups, and still be root if the agent
/// is, because only root may raise a hard limit.
pub fn apply(account: &Account) {
    let rules = Vec::from_iter(files().iter().flat_map(|file| read(file)).flatten());
    if rules.is_empty() {
        return;
    }
    let groups = rustix::process::getgroups().into_iter().flatten().map(|gid| gid.as_raw()).collect();
    let subject = Subject { name: &account.name, uid: account.uid.as_raw(), gid: account.gid.as_raw(), groups };
    // In a static binary each look-up starts a program, and a group tends to have several lines.
    let mut known = HashMap::new();
    let gid_of =
        |name: &str| *known.entry(name.to_owned()).or_insert_with(|| users::group_named(name).map(|gid| gid.as_raw()));
    Limits::of(&rules, &subject, gid_of).apply();
}

pub fn warn_of_mistakes() {
    for file in files() {
        host_file::warn(&file, MAX_FILE_BYTES, read(&file).into_iter().filter_map(Result::err));
    }
}

fn files() -> Vec<PathBuf> {
    let names = std::fs::read_dir(DROP_INS).into_iter().flatten().flatten();
    let is_read = |name: &[u8]| name.ends_with(b".conf") && !name.starts_with(b".");
    let mut files =
        Vec::from_iter(names.filter(|name| is_read(name.file_name().as_encoded_bytes())).map(|name| name.path()));
    files.sort();
    files.insert(0, MAIN_FILE.into());
    files
}

fn read(file: &std::path::Path) -> Vec<Result<Rule, Mistake>> {
    parse(&String::from_utf8_lossy(&host_file::read(file, MAX_FILE_BYTES)))
}

fn parse(text: &str) -> Vec<Result<Rule, Mistake>> {
    let rule = |(text, line): (&str, usize)| {
        let words = Vec::from_iter(text.split('#').next()?.split_whitespace());
        Rule::parse(&words).map_err(|problem| Mistake { line, problem }).transpose()
    };
    text.lines().zip(1..).filter_map(rule).collect()
}

impl Rule {
    /// `None` is a line that says nothing of a job: an empty one, or one that counts logins or changes the root.
    fn parse(words: &[&str]) -> Result<Option<Rule>, String> {
        let (domain, setting) = match *words {
            [] => return Ok(None),
            [domain, ..] if domain.starts_with('%') => return Ok(None),
            [domain, "-"] => (domain, Setting::Exempt),
            [domain, kind, item, value, ..] => {
                let [kind, item, value] = [kind, item, value].map(str::to_ascii_lowercase);
                if ["maxlogins", "maxsyslogins", "chroot"].contains(&&*item) {
                    return Ok(None);
                }
                (domain, Setting::parse(&kind, &item, &value)?)
            }
            _ => return Err("it is not DOMAIN TYPE ITEM VALUE".into()),
        };
        let parsed = Domain::parse(domain).ok_or_else(|| format!("{domain:?} is not a range of ids"))?;
        // PAM takes an exemption only for users and groups.
        Ok((parsed != Domain::Everyone || setting != Setting::Exempt).then_some(Rule { domain: parsed, setting }))
    }
}

impl Domain {
    fn parse(text: &str) -> Option<Domain> {
        let group = text.strip_prefix('@');
        let ids = match group.unwrap_or(text).split_once(':') {
            None if text == "*" => return Some(Domain::Everyone),
            None => return Some(group.map_or_else(|| Domain::User(text.into()), |name| Domain::Group(name.into()))),
            Some(("", only)) if group.is_some() => return only.parse().ok().map(Domain::Gid),
            Some(("", only)) => only.parse().ok().map(|only| only..=only)?,
            Some((first, "")) => first.parse().ok()?..=u32::MAX,
            Some((first, last)) => first.parse().ok()?..=last.parse().ok()?,
        };
        Some(if group.is_some() { Domain::PrimaryGids(ids) } else { Domain::Uids(ids) })
    }

    /// A line for the user outranks one for a group, and that one for everyone, in whatever order they come.
    fn rank(&self) -> u8 {
        match self {
            Domain::Everyone => 0,
            Domain::Group(_) | Domain::Gid(_) | Domain::PrimaryGids(_) => 1,
            Domain::User(_) | Domain::Uids(_) => 2,
        }
    }

    fn covers(&self, subject: &Subject, gid_of: &mut impl FnMut(&str) -> Option<u32>) -> bool {
        let is_member = |gid: u32| gid == subject.gid || subject.groups.contains(&gid);
        match self {
            Domain::User(name) => name == subject.name,
            Domain::Uids(uids) => uids.contains(&subject.uid),
            // As in Debian, so that a limit that is meant for people never stops the job that would repair the host.
            _ if subject.uid == 0 => false,
            Domain::Everyone => true,
            Domain::Group(name) => gid_of(name).is_some_and(is_member),
            Domain::Gid(gid) => is_member(*gid),
            Domain::PrimaryGids(gids) => gids.contains(&subject.gid),
        }
    }
}

impl Setting {
    fn parse(kind: &str, item: &str, value: &str) -> Result<Setting, String> {
        let (is_soft, is_hard) = match kind {
            "soft" => (true, false),
            "hard" => (false, true),
            "-" => (true, true),
            _ => return Err(format!("the type {kind:?} is not soft, hard or -")),
        };
        let unfit = || format!("{value:?} is not a value for {item}");
        let niceness = || value.parse::<i32>().map(|number| number.clamp(-20, 19)).map_err(|_| unfit());
        match (item, value) {
            ("priority", _) => return niceness().map(Setting::Priority),
            ("nonewprivs", "0" | "1") => return Ok(Setting::NoNewPrivileges(value == "1")),
            ("nonewprivs", _) => return Err(unfit()),
            _ => {}
        }
        let known = RESOURCES.into_iter().find(|(name, ..)| *name == item);
        let (_, resource, unit) = known.ok_or_else(|| format!("there is no item {item:?}"))?;
        let amount = match value {
            // The kernel counts this limit from 1, for a niceness of 19, to 40 for one of -20.
            _ if resource == Resource::Nice => (20 - niceness()?) as u64,
            "-1" | "unlimited" | "infinity" => UNLIMITED,
            _ => value.parse::<u64>().map_err(|_| unfit())?.saturating_mul(unit),
        };
        Ok(Setting::Limit { resource, soft: is_soft.then_some(amount), hard: is_hard.then_some(amount) })
    }
}

impl Limits {
    fn of(rules: &[Rule], subject: &Subject, mut gid_of: impl FnMut(&str) -> Option<u32>) -> Limits {
        let mut applying = Vec::from_iter(rules.iter().filter(|rule| rule.domain.covers(subject, &mut gid_of)));
        // The sort is stable, so of two lines of one rank the later still wins.
        applying.sort_by_key(|rule| rule.domain.rank());
        let mut limits = Limits::default();
        for rule in applying {
            match rule.setting {
                Setting::Exempt => return Limits::default(),
                Setting::Priority(niceness) => limits.priority = Some(niceness),
                Setting::NoNewPrivileges(on) => limits.no_new_privileges = on,
                Setting::Limit { resource, soft, hard } => {
                    match limits.resources.iter_mut().find(|(named, ..)| *named == resource) {
                        Some(earlier) => *earlier = (resource, soft.or(earlier.1), hard.or(earlier.2)),
                        None => limits.resources.push((resource, soft, hard)),
                    }
                }
            }
        }
        limits
    }

    /// An agent in a container, or one that is not root, may not raise a hard limit or its priority. The job then gets
    /// the most that the agent has, which serves it better than not running at all.
    fn apply(self) {
        for (resource, soft, hard) in self.resources {
            let inherited = rustix::process::getrlimit(resource);
            let [old_soft, old_hard] = [inherited.current, inherited.maximum].map(|limit| limit.unwrap_or(UNLIMITED));
            let set = |hard: u64| {
                let [current, maximum] =
                    [soft.unwrap_or(old_soft).min(hard), hard].map(|limit| (limit != UNLIMITED).then_some(limit));
                rustix::process::setrlimit(resource, Rlimit { current, maximum })
            };
            let hard = hard.map_or(old_hard, |hard| hard.min(ceiling(resource)));
            if set(hard).is_err() {
                let _ = set(old_hard);
            }
        }
        if let Some(niceness) = self.priority {
            let _ = rustix::process::setpriority_process(None, niceness);
        }
        if self.no_new_privileges {
            let _ = rustix::thread::set_no_new_privs(true);
        }
    }
}

/// The kernel refuses a limit on open files above `fs.nr_open`, even from root.
fn ceiling(resource: Resource) -> u64 {
    let nr_open = || std::fs::read_to_string("/proc/sys/fs/nr_open").ok()?.trim().parse().ok();
    (resource == Resource::Nofile).then(nr_open).flatten().unwrap_or(UNLIMITED)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For `name`, whose primary group is 100 and who is in `staff` (50) too.
    fn limits(text: &str, name: &str, uid: u32) -> Limits {
        let rules = Vec::from_iter(parse(text).into_iter().map(Result::unwrap));
        let subject = Subject { name, uid, gid: 100, groups: vec![50] };
        Limits::of(&rules, &subject, |group| (group == "staff").then_some(50))
    }

    fn open_files(text: &str, name: &str, uid: u32) -> Option<(Option<u64>, Option<u64>)> {
        limits(text, name, uid).resources.first().map(|(_, soft, hard)| (*soft, *hard))
    }

    #[test]
    fn a_user_outranks_a_group_and_that_everyone_and_soft_and_hard_are_settled_apart() {
        let text = "ann soft nofile 1\n@staff - nofile 2\n* - nofile 3\n@staff hard nofile 4\n@other - nofile 5";
        assert_eq!(open_files(text, "ann", 1000), Some((Some(1), Some(4))));
        assert_eq!(open_files(text, "bob", 1001), Some((Some(2), Some(4))));
        assert_eq!(open_files("* hard nofile 9", "bob", 1001), Some((None, Some(9))));
    }

    #[test]
    fn ranges_match_as_the_manual_page_says() {
        let covers = |domain: &str| open_files(&format!("{domain} - nofile 1"), "ann", 1000).is_some();
        assert!(["1000:", ":1000", "999:1000", "@:50", "@:100", "@100:", "@90:110"].into_iter().all(covers));
        assert!(!["1001:", ":1001", "1:999", "@:51", "@40:60", "Ann", "@nobody"].into_iter().any(covers));
    }

    #[test]
    fn root_gets_only_what_names_it_and_an_exempt_user_nothing() {
        assert_eq!(limits("* - nofile 1\n@staff - nproc 2\n@:100 - core 3", "root", 0), Limits::default());
        assert_eq!(open_files("root - nofile 7", "root", 0), Some((Some(7), Some(7))));
        assert_eq!(limits("ann - nofile 1\n@staff -\n* - priority 5", "ann", 1000), Limits::default());
        assert!(open_files("* -\nann - nofile 1", "ann", 1000).is_some());
    }

    #[test]
    fn values_are_converted_to_the_kernels_units() {
        let text = "*\tSOFT Stack 16 # KiB\r\n* soft cpu 2\n* soft nice -5\n* soft as Unlimited\n* soft core -1\n\
            * soft data 18446744073709551615\n* - priority 30\n* - nonewprivs 1\n%staff - maxlogins 2\n* - maxlogins 2";
        let found = limits(text, "ann", 1000);
        let soft = Vec::from_iter(found.resources.iter().map(|(_, soft, _)| soft.unwrap()));
        assert_eq!(soft, [16 << 10, 120, 25, UNLIMITED, UNLIMITED, UNLIMITED]);
        assert_eq!((found.priority, found.no_new_privileges), (Some(19), true));
    }

    #[test]
    fn a_mistake_names_its_line_and_its_cause() {
        for (line, cause) in [
            ("ann nofile 5", "not DOMAIN TYPE ITEM VALUE"),
            ("ann both nofile 5", "not soft, hard or -"),
            ("ann - nofiles 5", "no item \"nofiles\""),
            ("ann - nofile 64k", "\"64k\" is not a value for nofile"),
            ("1:x - nofile 5", "not a range"),
        ] {
            let mistake = parse(&format!("# note\n\n{line}")).remove(0).unwrap_err();
            assert!(mistake.line == 3 && mistake.problem.contains(cause), "{mistake:?}");
        }
    }
}
