//! Recognises the command lines that Ansible builds. Anything that differs from those in the least is not recognised.

use serde::{Deserialize, Serialize};

/// The starts of the commands with which Ansible looks after its temporary files. They read no input.
const HELPERS: [&str; 7] = ["echo ~", "( umask 77 && mkdir -p ", "rm -f -r ", "chmod ", "chown ", "chgrp ", "setfacl "];
/// Any other flag of sudo's may prompt, or read a profile that a task has changed.
const SUDO_FLAGS: [&str; 4] = ["-H", "-S", "-n", "-E"];
/// Ansible ends a command with this, so that its shell does not exec the last program.
const ENDING: &str = " && sleep 0";

/// How Ansible starts Python. Two tasks with the same one would get the same process.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Launcher {
    shell: String,
    /// sudo and its flags, and then its own shell, or nothing.
    sudo: Vec<String>,
    /// The task's `environment`, as quoted assignments.
    variables: Vec<String>,
    python: String,
}

#[derive(Debug, Deserialize, PartialEq, Serialize)]
pub enum Command {
    /// Python, with a module on its standard input. With `become`, Ansible sends that only once it has read `marker`.
    Module { launcher: Launcher, marker: Option<String> },
    /// Shell code that looks after temporary files, or writes its input to one.
    Helper { script: String, has_input: bool },
    /// The start of an async task, which always gets a session of its own.
    Async { launcher: Launcher, job: String },
    /// Anything else, which gets one too.
    Other,
}

impl Command {
    pub fn recognise(line: &str) -> Option<Command> {
        if line.starts_with("dd of=") {
            return Some(Command::Helper { script: line.to_owned(), has_input: !line.ends_with(" count=0") });
        }
        let [shell, flag, script] = <[String; 3]>::try_from(shlex::split(line)?).ok()?;
        let script = script.strip_suffix(ENDING).filter(|_| flag == "-c" && shell.ends_with("sh"))?;
        if shell == "/bin/sh" && HELPERS.iter().any(|start| script.starts_with(start)) {
            return Some(Command::Helper { script: script.to_owned(), has_input: false });
        }
        let (sudo, marker, script) = without_sudo(script)?;
        let words = shlex::split(&script)?;
        let variables = Vec::from_iter(words.iter().map_while(|word| assignment(word)));
        let (python, arguments) = words[variables.len()..].split_first().filter(|(python, _)| is_python(python))?;
        let launcher = Launcher { shell, sudo, variables, python: python.clone() };
        match arguments {
            // The comparison shows that no word was anything to the shell but a word.
            [] if launcher.python_line() == script => Some(Command::Module { launcher, marker }),
            [wrapper, job, ..] if wrapper.ends_with("async_wrapper.py") => {
                Some(Command::Async { launcher: Launcher { variables: Vec::new(), ..launcher }, job: job.clone() })
            }
            _ => None,
        }
    }
}

impl Launcher {
    /// The same Python as the session's own account, with nothing added.
    pub fn bare(&self) -> Launcher {
        Launcher { shell: "/bin/sh".into(), python: self.python.clone(), ..Launcher::default() }
    }

    /// The account that sudo changes to, unless that is its default.
    pub fn become_user(&self) -> Option<&str> {
        self.sudo.iter().skip_while(|word| *word != "-u").nth(1).map(String::as_str)
    }

    pub fn is_bare(&self) -> bool {
        self.sudo.is_empty() && self.variables.is_empty()
    }

    /// A command and its first input, which together run a program with the path of Python and these as its arguments.
    /// The working directory is kept off the search path, where it could hide the standard library.
    pub fn start(&self, program: &str, arguments: &[String]) -> (String, String) {
        let (size, variables) = (program.len(), self.variables.join(" "));
        let boot = format!("import sys;sys.path[:]=filter(None,sys.path);exec(sys.stdin.buffer.read({size}))");
        let words =
            [self.python.as_str(), "-c", &boot, &self.python].into_iter().chain(arguments.iter().map(String::as_str));
        let mut script = join(words);
        // A command is stored and input is not, and a task's variables may hold a password.
        if !variables.is_empty() {
            script = format!(r#"eval "$(dd bs=1 count={} 2>/dev/null)" {}"#, variables.len(), quote(&script));
        }
        if !self.sudo.is_empty() {
            script = join(self.sudo.iter().map(String::as_str).chain(["-c", &script]));
        }
        (join([self.shell.as_str(), "-c", &script]), variables + program)
    }

    fn python_line(&self) -> String {
        [&self.variables[..], std::slice::from_ref(&self.python)].concat().join(" ")
    }
}

/// Takes `sudo FLAGS SHELL -c 'echo MARKER ; SCRIPT'` apart. A script with no sudo is returned whole.
fn without_sudo(script: &str) -> Option<(Vec<String>, Option<String>, String)> {
    let words = shlex::split(script)?;
    let [program, flags @ .., shell, flag, inner] = &words[..] else { return Some((Vec::new(), None, script.into())) };
    if program != "sudo" && !program.ends_with("/sudo") {
        return Some((Vec::new(), None, script.into()));
    }
    let flags = if let [flags @ .., user_flag, _] = flags
        && user_flag == "-u"
    {
        flags
    } else {
        flags
    };
    let is_plain =
        flags.iter().all(|flag| SUDO_FLAGS.contains(&flag.as_str())) && flags.iter().any(|flag| flag == "-n");
    let (marker, rest) = inner.strip_prefix("echo ")?.split_once(" ; ")?;
    let is_recognised = is_plain && shell.ends_with("sh") && flag == "-c" && marker.starts_with("BECOME-SUCCESS-");
    is_recognised.then(|| (words[..words.len() - 2].to_vec(), Some(marker.to_owned()), rest.to_owned()))
}

fn assignment(word: &str) -> Option<String> {
    let (name, value) = word.split_once('=')?;
    let is_name =
        name.starts_with(|c: char| !c.is_ascii_digit()) && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    is_name.then(|| format!("{name}={}", quote(value)))
}

/// One that is found through the `PATH` may be another at the next task.
fn is_python(path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or_default().trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
    path.starts_with('/') && quote(path) == path && ["python", "platform-python"].contains(&name)
}

fn join<'a>(words: impl IntoIterator<Item = &'a str>) -> String {
    Vec::from_iter(words.into_iter().map(quote)).join(" ")
}

/// Quotes exactly as Python does, so that what Ansible has quoted can be compared.
fn quote(word: &str) -> String {
    if !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "_@%+=:,./-".contains(c)) {
        return word.to_owned();
    }
    format!("'{}'", word.replace('\'', r#"'"'"'"#))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn recognise(script: &str) -> Option<Command> {
        Command::recognise(&join(["/bin/sh", "-c", &format!("{script}{ENDING}")]))
    }

    fn sudo(flags: &str, script: &str) -> String {
        format!("sudo {flags} /bin/sh -c {}", quote(&format!("echo BECOME-SUCCESS-abc ; {script}")))
    }

    #[test]
    fn a_module_is_started_again_with_its_own_account_and_variables() {
        let line = sudo("-H -S -n  -u app", r#"A='it'"'"'s $x' B='' /usr/bin/python3.11"#);
        let Some(Command::Module { launcher, marker }) = recognise(&line) else { panic!("{line}") };
        assert_eq!(marker.as_deref(), Some("BECOME-SUCCESS-abc"));
        let (command, input) = launcher.start("", &[]);
        let outer = shlex::split(&shlex::split(&command).unwrap()[2]).unwrap();
        assert_eq!(outer[..8], ["sudo", "-H", "-S", "-n", "-u", "app", "/bin/sh", "-c"]);
        assert_eq!(shlex::split(&input).unwrap(), ["A=it's $x", "B="]);
        assert!(outer[8].contains("/usr/bin/python3.11 -c") && !command.contains("$x"), "{command}");
        assert!(
            matches!(recognise("/usr/bin/python3"), Some(Command::Module { launcher, marker: None }) if launcher.is_bare())
        );
    }

    #[test]
    fn whatever_could_behave_otherwise_in_a_fork_is_not_recognised() {
        for script in [
            "python3".to_owned(),
            "/usr/bin/perl".to_owned(),
            "/usr/bin/python3 -E".to_owned(),
            "/usr/bin/python3 /tmp/AnsiballZ_stat.py".to_owned(),
            "A=$HOME /usr/bin/python3".to_owned(),
            "A=1;B=2 /usr/bin/python3".to_owned(),
            "cd /srv && /usr/bin/python3".to_owned(),
            sudo("-H -S -p prompt -u root", "/usr/bin/python3"),
            sudo("-i -n -u root", "/usr/bin/python3"),
            sudo("-H -S -n -u root", "/usr/bin/python3").replace("sudo", "doas"),
        ] {
            assert_eq!(recognise(&script), None, "{script}");
        }
    }
}
