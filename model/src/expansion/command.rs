//! Finds the words of a command that a shell will read as code, such as the one after `sh -c`.

use crate::template::{Guard, ShellText, is_shell};

/// Programs that run a command which follows among their arguments.
const WRAPPERS: &str = "busybox chroot doas docker env incus ionice kubectl lxc nice nohup nsenter podman setpriv \
    setsid sshpass stdbuf sudo systemd-run timeout unshare";
/// These take a shell as an account's setting, and a comment after `-c`.
const ACCOUNT_TOOLS: [&str; 2] = ["useradd", "usermod"];
/// The options of ssh that take a value.
const SSH_VALUE_OPTIONS: &str = "BbcDEeFIiJLlmOoPpQRSWw";

/// Follows a command's words from the first on. Ask for the [`guard`](Self::guard) of each word, expand it, and then
/// [`push`](Self::push) what it came to, since a template can give the shell's name or its `-c`.
#[derive(Default)]
pub(super) struct CommandLine {
    state: State,
    /// The next word is the value of an option.
    expects_value: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Start,
    /// Among the arguments of a program. If that is a known wrapper, any of them may be another program.
    Arguments {
        is_wrapper: bool,
    },
    /// Among a shell's options. `is_run` is false if the shell may only have been named, as in `which bash`.
    Shell {
        text: ShellText,
        has_script: bool,
        reads_stdin: bool,
        is_run: bool,
    },
    /// Among the arguments of `su`, `runuser` or `flock`, which give the word after their `-c` to a shell.
    /// `operands_left` is how many more may come before the rest is a command of its own.
    Delegate {
        has_script: bool,
        operands_left: usize,
    },
    Ssh {
        has_destination: bool,
    },
    /// Within the command that ssh gives to the remote shell. `shell` is set if it ends with a shell and its options.
    Remote {
        shell: Option<ShellText>,
    },
    /// The rest are plain arguments.
    Done,
}

impl CommandLine {
    /// What the next word is for. `word` is that word as it is written.
    pub fn guard(&self, word: &str) -> Option<Guard> {
        let script = Some(Guard::Shell(ShellText::Script));
        match self.state {
            State::Start => Some(Guard::Program),
            _ if self.expects_value => None,
            State::Shell { text, has_script: true, .. } => Some(Guard::Shell(text)),
            State::Delegate { has_script, .. } if has_script || word.starts_with("--command=") => script,
            State::Ssh { .. } if word.starts_with('-') => None,
            State::Ssh { has_destination: false } => Some(Guard::Destination),
            State::Ssh { has_destination: true } => script,
            State::Remote { .. } => Some(Guard::Shell(ShellText::Arguments)),
            State::Arguments { .. } | State::Shell { .. } | State::Delegate { .. } | State::Done => None,
        }
    }

    /// What the job's standard input is for, once every word has been pushed.
    pub fn stdin_guard(&self) -> Option<Guard> {
        match self.state {
            State::Shell { text, has_script: false, is_run: true, .. } | State::Remote { shell: Some(text) } => {
                Some(Guard::Shell(text))
            }
            State::Ssh { has_destination: true } => Some(Guard::Shell(ShellText::Script)),
            _ => None,
        }
    }

    pub fn push(&mut self, word: &str) {
        if std::mem::take(&mut self.expects_value) {
            return;
        }
        // The letters of a word such as `-euc`.
        let letters = word.strip_prefix('-').filter(|letters| !letters.starts_with('-')).unwrap_or_default();
        let is_option = word.starts_with('-');
        self.state = match self.state {
            State::Start | State::Arguments { is_wrapper: true } => {
                program(word, true).unwrap_or(State::Arguments { is_wrapper: self.state != State::Start })
            }
            State::Arguments { is_wrapper: false } => program(word, false).unwrap_or(self.state),
            State::Shell { text, has_script, reads_stdin, is_run } if is_option || word.starts_with('+') => {
                let is_long = word.starts_with("--");
                self.expects_value =
                    (!is_long && word.ends_with(['o', 'O'])) || ["--rcfile", "--init-file"].contains(&word);
                let has_script = has_script || letters.contains('c') || word == "--command";
                State::Shell { text, has_script, reads_stdin: reads_stdin || letters.contains('s'), is_run }
            }
            State::Shell { has_script: true, .. } | State::Delegate { has_script: true, .. } => State::Done,
            State::Shell { reads_stdin: true, .. } => self.state,
            // It is a script's path, or the word before it was no shell, as a container of that name is not.
            State::Shell { .. } => program(word, false).unwrap_or(State::Arguments { is_wrapper: false }),
            State::Delegate { operands_left, .. } if is_option || word.parse::<f64>().is_ok() => {
                State::Delegate { has_script: letters.ends_with('c') || word == "--command", operands_left }
            }
            State::Delegate { operands_left: 0, .. } => {
                program(word, true).unwrap_or(State::Arguments { is_wrapper: false })
            }
            State::Delegate { operands_left, .. } => {
                State::Delegate { has_script: false, operands_left: operands_left - 1 }
            }
            State::Ssh { .. } if is_option => {
                let first_with_value = letters.find(|letter| SSH_VALUE_OPTIONS.contains(letter));
                self.expects_value = first_with_value.is_some_and(|at| at + 1 == letters.len());
                self.state
            }
            State::Ssh { has_destination: false } => State::Ssh { has_destination: true },
            State::Remote { .. } if is_option => self.state,
            State::Ssh { has_destination: true } | State::Remote { .. } => {
                State::Remote { shell: word.split_whitespace().rfind(|word| !word.starts_with('-')).and_then(is_shell) }
            }
            State::Done => State::Done,
        };
    }
}

/// The state after a word that names a program which matters here. `is_run` says whether it stands where a program
/// does.
fn program(word: &str, is_run: bool) -> Option<State> {
    if let Some(text) = is_shell(word) {
        return Some(State::Shell { text, has_script: false, reads_stdin: false, is_run });
    }
    match word.rsplit('/').next().filter(|_| is_run)? {
        "su" | "runuser" => Some(State::Delegate { has_script: false, operands_left: usize::MAX }),
        "flock" => Some(State::Delegate { has_script: false, operands_left: 1 }),
        "ssh" => Some(State::Ssh { has_destination: false }),
        name if ACCOUNT_TOOLS.contains(&name) => Some(State::Done),
        name => {
            WRAPPERS.split_whitespace().any(|wrapper| wrapper == name).then_some(State::Arguments { is_wrapper: true })
        }
    }
}
