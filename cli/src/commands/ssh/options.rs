//! Reads ssh's command line. Each flag is turned into the `-o` setting that it stands for.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::time::Duration;

use leasehand_model::syntax::{glob, parse_duration};

use super::forward::{self, Forward};

const FLAGS: &str = "1246AaCfGgKkMNnqsTtVvXxYy";
const FLAGS_WITH_VALUES: &str = "BbcDEeFIiJLlmOoPpQRSWw";
/// Where distributions keep the program behind the `sftp` subsystem, which scp uses too.
const SFTP: &str = "for server in /usr/lib/openssh/sftp-server /usr/libexec/openssh/sftp-server /usr/lib/ssh/sftp-server \
    /usr/libexec/ssh/sftp-server /usr/libexec/sftp-server; do [ -x $server ] && exec $server; done; \
    echo this host has no sftp-server >&2; exit 127";

#[derive(Debug, PartialEq)]
pub enum Request {
    Session(Box<Options>),
    /// `-G`, by which git finds out that this is like OpenSSH.
    Describe(Box<Options>),
    /// `-O stop` or `-O exit`, by which Ansible asks for a fresh login.
    Reset(Box<Options>),
    /// `-O check`, which asks for a master connection.
    Nothing,
    Version,
    Help,
}

#[derive(Debug, Default, PartialEq)]
pub struct Options {
    pub host: String,
    pub user: String,
    /// It is never dialled, and only tells apart the hosts that share an address in an inventory.
    pub port: String,
    pub command: String,
    pub tty: Tty,
    pub no_stdin: bool,
    pub quiet: bool,
    pub escape: Option<u8>,
    pub connect_timeout: Option<Duration>,
    pub profile: Option<String>,
    pub controllers: Option<String>,
    pub proxy: Option<String>,
    pub override_reason: Option<String>,
    /// `-L`.
    pub forwards: Vec<Forward>,
    /// `-W`.
    pub stdio_forward: Option<String>,
    /// `-N`.
    pub no_command: bool,
    /// `-g`: a forward that names no address listens on every one.
    pub gateway_ports: bool,
    clear_forwards: bool,
    set_env: BTreeMap<String, String>,
    send_env: Vec<String>,
    subsystem: bool,
    describe: bool,
    reset: bool,
    /// As in ssh, the first value of a setting holds.
    given: BTreeSet<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Tty {
    #[default]
    Auto,
    No,
    Yes,
    Force,
}

pub fn parse(words: Vec<OsString>) -> Result<Request, String> {
    let not_text = |word: OsString| format!("the argument {word:?} is not UTF-8; with rsync, pass such names with -s");
    let words = words.into_iter().map(|word| word.into_string().map_err(not_text)).collect::<Result<Vec<_>, _>>()?;
    let mut words = words.into_iter().peekable();
    let mut options =
        Options { escape: Some(b'~'), send_env: vec!["LANG".into(), "LC_*".into()], ..Options::default() };
    // As in OpenSSH, options may stand on both sides of the host. They end at the command's first word, or at `--`.
    let (mut host, mut has_ended) = (None, false);
    while let Some(word) = words.next_if(|word| host.is_none() || (!has_ended && is_option(word))) {
        if has_ended || !is_option(&word) {
            host = Some(options.take_destination(&word));
            if has_ended {
                words.next_if_eq("--");
            }
            continue;
        }
        let mut value = |flag: &str, attached: &str| match attached {
            "" => words.next().ok_or_else(|| format!("{flag} needs a value")),
            _ => Ok(attached.to_owned()),
        };
        match word.split_once('=').unwrap_or((&word, "")) {
            ("--", "") => has_ended = true,
            ("--help" | "-h", _) => return Ok(Request::Help),
            (flag @ "--profile", attached) => options.profile = Some(value(flag, attached)?),
            (flag @ "--override", attached) => options.override_reason = Some(value(flag, attached)?),
            (flag @ "--proxy", attached) => options.proxy = Some(value(flag, attached)?),
            (flag @ "--controller", attached) => options.controllers = Some(value(flag, attached)?),
            (flag, _) if flag.starts_with("--") => return Err(unknown(flag)),
            _ => {
                for (place, letter) in word.char_indices().skip(1) {
                    let (flag, takes_value) = (format!("-{letter}"), FLAGS_WITH_VALUES.contains(letter));
                    if !takes_value && !FLAGS.contains(letter) {
                        return Err(unknown(&flag));
                    }
                    let value = if takes_value { value(&flag, &word[place + 1..])? } else { String::new() };
                    if let Some(request) = options.flag(letter, &value).map_err(|why| format!("{flag}: {why}"))? {
                        return Ok(request);
                    }
                    if takes_value {
                        break;
                    }
                }
            }
        }
    }
    let host = host.ok_or("name a host, as in `leasehand ssh web-1`; --help says more")?;
    options.finish(&host, words.collect::<Vec<_>>().join(" "))
}

fn is_option(word: &str) -> bool {
    word.len() > 1 && word.starts_with('-')
}

impl Options {
    pub fn environment(&self) -> BTreeMap<String, String> {
        let local =
            std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        let sent = local.filter(|(name, _)| self.send_env.iter().any(|pattern| glob::matches(pattern, name)));
        sent.chain(self.set_env.clone()).collect()
    }

    fn flag(&mut self, letter: char, value: &str) -> Result<Option<Request>, String> {
        match letter {
            'V' => return Ok(Some(Request::Version)),
            'O' if value == "check" => return Ok(Some(Request::Nothing)),
            'O' if ["stop", "exit"].contains(&value) => self.reset = true,
            'O' => return Err("there is no master connection to ask".into()),
            'R' | 'D' => self.set("remoteforward", value)?,
            'L' => self.forwards.push(value.parse()?),
            'W' if self.stdio_forward.is_some() => return Err("give it once".into()),
            'W' => self.stdio_forward = Some(forward::destination(value)?),
            'g' => self.gateway_ports = true,
            'Q' => return Err("there are no ssh algorithms to list; the mesh uses TLS 1.3".into()),
            'o' => {
                let (key, value) = value.trim().split_once(['=', ' ', '\t']).ok_or("write it as Key=value")?;
                let value = value.trim_start_matches(['=', ' ', '\t']);
                self.set(&key.to_ascii_lowercase(), value).map_err(|why| format!("{key}: {why}"))?;
            }
            'l' => self.set("user", value)?,
            'e' => self.set("escapechar", value)?,
            'p' => self.set("port", value)?,
            'w' => self.set("tunnel", "yes")?,
            'A' => self.set("forwardagent", "yes")?,
            'X' | 'Y' => self.set("forwardx11", "yes")?,
            'N' => self.set("sessiontype", "none")?,
            'f' => self.set("forkafterauthentication", "yes")?,
            'n' => self.no_stdin = true,
            'q' => self.quiet = true,
            's' => self.subsystem = true,
            'G' => self.describe = true,
            't' | 'T' => {
                self.given.insert("requesttty".into());
                let more = if matches!(self.tty, Tty::Yes | Tty::Force) { Tty::Force } else { Tty::Yes };
                self.tty = if letter == 't' { more } else { Tty::No };
            }
            _ => {}
        }
        Ok(None)
    }

    fn set(&mut self, key: &str, text: &str) -> Result<(), String> {
        if !self.given.insert(key.into()) && !["sendenv", "localforward"].contains(&key) {
            return Ok(());
        }
        let words = unquoted(text);
        let value = words.first().map_or("", String::as_str);
        let is = |choices: &[&str]| choices.iter().any(|choice| value.eq_ignore_ascii_case(choice));
        let on = !is(&["no", "false", "none"]);
        let cannot = |what: &str| Err(format!("leasehand ssh cannot {what}; leave this option out"));
        match key {
            "localforward" => self.forwards.push(words.join(":").parse()?),
            "clearallforwardings" => self.clear_forwards = on,
            "gatewayports" => self.gateway_ports |= on,
            "remoteforward" | "dynamicforward" => {
                return cannot("do remote or dynamic port forwarding, but only -L and -W");
            }
            "tunnel" if on => return cannot("make tunnels"),
            "forwardagent" if on => return cannot("forward an ssh agent"),
            "forwardx11" if on => return cannot("forward X11"),
            "forkafterauthentication" if on => return cannot("go into the background"),
            "sessiontype" if is(&["none"]) => self.no_command = true,
            "sessiontype" => self.subsystem = is(&["subsystem"]),
            "user" => self.user = value.into(),
            "port" => self.port = value.into(),
            "hostname" => self.host = value.into(),
            "remotecommand" if text != "none" => self.command = text.into(),
            "stdinnull" => self.no_stdin |= on,
            "sendenv" => self.send_env.extend(words),
            "setenv" => {
                let pairs =
                    words.iter().map(|word| word.split_once('=').map(|(name, value)| (name.into(), value.into())));
                self.set_env = pairs.collect::<Option<_>>().ok_or("write each variable as NAME=value")?;
            }
            "requesttty" if is(&["force"]) => self.tty = Tty::Force,
            "requesttty" if !is(&["auto"]) => self.tty = if on { Tty::Yes } else { Tty::No },
            "escapechar" => {
                self.escape = match value.as_bytes() {
                    b"none" => None,
                    [character] => Some(*character),
                    [b'^', letter] => Some(letter & 0x1f),
                    _ => return Err("give one character, ^ and a letter, or none".into()),
                }
            }
            "connecttimeout" if on => {
                let seconds = value.parse().map(Duration::from_secs);
                let wait = seconds.or_else(|_| parse_duration(value)).map_err(|error| error.to_string())?;
                self.connect_timeout = Some(wait).filter(|wait| !wait.is_zero());
            }
            _ => {}
        }
        Ok(())
    }

    /// Returns the host. A user in it counts as a setting at that place: after an earlier `-l`, and before a later one.
    fn take_destination(&mut self, destination: &str) -> String {
        let url = destination.strip_prefix("ssh://").map(|rest| rest.split([':', '/']).next().unwrap_or(rest));
        let destination = url.unwrap_or(destination);
        let (user, host) = destination.rsplit_once('@').unwrap_or(("", destination));
        if self.user.is_empty() && !user.is_empty() {
            self.user = user.into();
            self.given.insert("user".into());
        }
        host.into()
    }

    fn finish(mut self, host: &str, command: String) -> Result<Request, String> {
        self.host = if self.host.is_empty() { host.into() } else { self.host.replace("%h", host) };
        match (self.subsystem, &*command) {
            (true, "sftp") => self.command = format!("exec /bin/sh -c '{SFTP}'"),
            (true, other) => return Err(format!("-s: the only subsystem is sftp, not {other:?}")),
            (false, "") => {}
            (false, _) if self.command.is_empty() => self.command = command,
            (false, _) => return Err("give either a command or RemoteCommand, not both".into()),
        }
        if self.clear_forwards || self.stdio_forward.is_some() {
            self.forwards.clear();
        }
        if (self.no_command || self.stdio_forward.is_some()) && !self.command.is_empty() {
            return Err("-N and -W run no command; leave out one or the other".into());
        }
        if self.reset {
            return Ok(Request::Reset(self.into()));
        }
        Ok(if self.describe { Request::Describe(self.into()) } else { Request::Session(self.into()) })
    }
}

/// The words of a setting, which quotes may hold together.
fn unquoted(text: &str) -> Vec<String> {
    let (mut words, mut word, mut quote) = (Vec::new(), None::<String>, None);
    for character in text.chars() {
        match (quote, character) {
            (None, '"' | '\'') => quote = Some(character),
            (Some(open), _) if open == character => quote = None,
            (None, ' ' | '\t') => words.extend(word.take()),
            _ => word.get_or_insert_default().push(character),
        }
    }
    words.extend(word);
    words
}

fn unknown(flag: &str) -> String {
    format!("ssh has no option {flag}; `leasehand ssh --help` lists those that count here")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(line: &str) -> Result<Request, String> {
        parse(line.split('|').map(Into::into).collect())
    }

    fn session(line: &str) -> Options {
        let Ok(Request::Session(options)) = read(line) else { panic!("{line}: {:?}", read(line)) };
        *options
    }

    #[test]
    fn it_reads_what_ansible_rsync_and_mitogen_send() {
        let ansible = session(
            r#"-vvv|-C|-o|ControlMaster=auto|-o|User="root"|-o|ConnectTimeout=10|-o|ControlPath="/a b"|-tt|h|/bin/sh -c 'x'"#,
        );
        assert_eq!((&*ansible.user, &*ansible.host, &*ansible.command), ("root", "h", "/bin/sh -c 'x'"));
        assert_eq!((ansible.tty, ansible.connect_timeout), (Tty::Force, Some(Duration::from_secs(10))));
        let rsync = session("-S|none|-i|key|-o|Port=22|-4|-l|app|h|rsync|--server|-logDtpre.iLsfxC|.|/srv");
        assert_eq!((&*rsync.user, &*rsync.command), ("app", "rsync --server -logDtpre.iLsfxC . /srv"));
        assert_eq!(session("-o|LogLevel ERROR|-oForwardAgent no|-o|user = app|-lroot|--|other@h").user, "app");
        assert_eq!(read("-C|-O|check|h"), Ok(Request::Nothing));
        assert!(matches!(read("-C|-O|stop|h"), Ok(Request::Reset(options)) if options.host == "h"));
    }

    #[test]
    fn options_may_follow_the_host_and_the_first_user_holds() {
        let after = session("h|-l|app|-tt|-o|HostName=%h.lan|--profile|p|id|-un");
        assert_eq!((&*after.user, &*after.host, &*after.command), ("app", "h.lan", "id -un"));
        assert_eq!((after.tty, after.profile.as_deref()), (Tty::Force, Some("p")));
        assert_eq!((&*session("a@h|-l|b").user, &*session("-l|b|a@h").user), ("a", "b"));
        assert_eq!(session("h|-s|sftp").command, session("-s|h|sftp").command);
        assert!(read("h|-R|80:db:80").unwrap_err().contains("port forwarding"));
    }

    #[test]
    fn options_end_at_the_command_or_at_two_dashes() {
        assert_eq!(session("h|ls|-l|-t|--profile").command, "ls -l -t --profile");
        assert_eq!((&*session("--|h|-l|x").command, &*session("h|-t|--|-l|--").command), ("-l x", "-l --"));
        assert_eq!((&*session("--|-h|--|ls").host, &*session("--|h|--|ls").command), ("-h", "ls"));
        assert_eq!(session("a@b@h|--|ls|--|x").command, "ls -- x");
        assert_eq!((&*session("a@b@h").user, &*session("ssh://git@h:22").host), ("a@b", "h"));
    }

    #[test]
    fn variables_are_set_with_their_spaces() {
        let environment = session(r#"-o|SetEnv=A="1 2" B=|h"#).environment();
        assert_eq!((&*environment["A"], &*environment["B"]), ("1 2", ""));
    }

    #[test]
    fn what_cannot_be_honoured_is_refused_by_name() {
        for (line, cause) in [
            ("-L|80:db|h", "-L: write it as"),
            ("-W|db|h", "-W: \"db\" is neither HOST:PORT"),
            ("-CR80:db:80|h", "-R: leasehand ssh cannot do remote or dynamic port forwarding"),
            ("-o|ForwardAgent=yes|h", "-o: ForwardAgent: leasehand ssh cannot forward an ssh agent"),
            ("-N|h|id", "-N and -W run no command"),
            ("-z|h", "ssh has no option -z"),
            ("-é|h", "ssh has no option -é"),
            ("-l", "-l needs a value"),
            ("-t", "name a host"),
        ] {
            assert!(read(line).unwrap_err().starts_with(cause), "{line}: {:?}", read(line));
        }
    }
}
