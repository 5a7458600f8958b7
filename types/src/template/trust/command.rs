//! Follows the words of one command, to find those that name a program or that a shell will read as code.

use super::programs::{
    CONTAINER_TOOLS, DASHED_TOOLS, INERT_PROGRAMS, LONG_VALUE_OPTIONS, SSH_VALUE_OPTIONS, STDIN_PATHS, WRAPPERS,
    Wrapper, base_name, is_among, is_assignment, is_shell,
};
use super::shell::{self, ShellText};

/// Ask for the [`role`](Self::role) of each word, expand it, and then [`push`](Self::push) what it came to, since a
/// template can give the shell's name or its `-c`.
#[derive(Debug, Default)]
pub struct CommandLine {
    state: State,
    /// The next word is the value of an option.
    expects_value: bool,
    /// The shell code among its words so far.
    script: String,
    /// A `--` has ended the options of the program whose arguments these are.
    has_ended_options: bool,
    /// The next `--` starts another command, and so ends no options.
    expects_command: bool,
}

/// What a word with the role [`Role::Argument`] can do. This matters only for the text of a runbook's caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Argument {
    /// It is an option if it starts with a dash.
    Word,
    /// It comes after `--`.
    Operand,
    /// It names the script that a shell runs.
    ScriptPath,
    /// It is an option of ssh, or the value of one. Some of those name a command to run.
    SshOption,
    /// It tells `sudo`, `su`, `chroot` or their like as whom, or where, to run a command.
    Privilege,
}

/// What a word of a command is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Argument,
    Program,
    Script(ShellText),
    /// The host that `ssh` connects to.
    Destination,
    /// A word of the command that ssh joins and gives to the remote shell, after this many others.
    Remote(usize),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum State {
    #[default]
    Start,
    Wrapped(Wrapper),
    /// Among the arguments of another program, any of which may start a shell. Behind a wrapper or a container tool,
    /// they may also start `ssh` or `su`.
    Arguments {
        is_wrapped: bool,
    },
    /// Among a shell's options. `reads_stdin` is set if the words that follow name no script.
    Shell {
        text: ShellText,
        has_script: bool,
        reads_stdin: bool,
    },
    Ssh {
        has_destination: bool,
    },
    Remote {
        words: usize,
    },
    /// After a script, whose arguments these are.
    ScriptArguments,
    Inert,
}

impl CommandLine {
    /// A shell that has been given this script.
    pub fn of_script(script: &str) -> CommandLine {
        CommandLine { state: State::ScriptArguments, script: script.to_owned(), ..CommandLine::default() }
    }

    /// What the next word is for. `start` is as much of that word as is known.
    pub fn role(&self, start: &str) -> Role {
        match self.state {
            _ if self.expects_value => Role::Argument,
            State::Start => Role::Program,
            State::Wrapped(Wrapper { takes_script: true, .. }) if start.starts_with("--command=") => {
                Role::Script(ShellText::Script)
            }
            State::Wrapped(Wrapper { operands: 0, .. }) if !start.starts_with('-') && !is_assignment(start) => {
                Role::Program
            }
            State::Shell { text, has_script: true, .. } => Role::Script(text),
            State::Ssh { .. } if start.starts_with('-') => Role::Argument,
            State::Ssh { has_destination: false } => Role::Destination,
            State::Ssh { has_destination: true } => Role::Remote(0),
            State::Remote { words } => Role::Remote(words),
            _ => Role::Argument,
        }
    }

    /// What the next word can do, if its role is [`Role::Argument`].
    pub fn argument(&self, start: &str) -> Argument {
        match self.state {
            State::Ssh { .. } => Argument::SshOption,
            State::Wrapped(Wrapper { starts_shell: true, .. }) if self.expects_value || !is_assignment(start) => {
                Argument::Privilege
            }
            State::Shell { reads_stdin: false, .. } if !self.expects_value => Argument::ScriptPath,
            _ if self.has_ended_options => Argument::Operand,
            _ => Argument::Word,
        }
    }

    /// Whether its program is known to run none of its arguments.
    pub fn is_inert(&self) -> bool {
        self.state == State::Inert
    }

    pub fn script_len(&self) -> usize {
        self.script.len()
    }

    /// The kind of shell that may read the command's standard input as its script, once every word has been pushed.
    /// Scripts within scripts are followed to this `depth`, and any deeper one is taken to start such a shell.
    pub fn stdin_reader(&self, depth: usize) -> Option<ShellText> {
        match self.state {
            State::Shell { text, has_script: false, .. } => Some(text),
            State::Wrapped(Wrapper { starts_shell: true, .. }) | State::Ssh { has_destination: true } => {
                Some(ShellText::Script)
            }
            State::ScriptArguments | State::Remote { .. } => match depth.checked_sub(1) {
                Some(depth) => shell::stdin_reader(&self.script, depth),
                None => Some(ShellText::Script),
            },
            _ => None,
        }
    }

    pub fn push(&mut self, word: &str) {
        if std::mem::take(&mut self.expects_value) {
            return;
        }
        let is_option = word.starts_with('-');
        let was_among_arguments = self.is_among_arguments();
        self.state = match self.state {
            State::Start if is_assignment(word) => State::Start,
            State::Start => program(word, false),
            State::Wrapped(wrapper) if is_option => self.wrapper_option(wrapper, word),
            State::Wrapped(Wrapper { operands: 0, .. }) if is_assignment(word) => self.state,
            State::Wrapped(Wrapper { operands: 0, .. }) => program(word, true),
            State::Wrapped(wrapper) => State::Wrapped(Wrapper { operands: wrapper.operands - 1, ..wrapper }),
            State::Arguments { is_wrapped } => argument(word, is_wrapped),
            State::Shell { text, has_script, reads_stdin } if is_option || word.starts_with('+') => {
                let is_long = word.starts_with("--");
                self.expects_value =
                    (!is_long && word.ends_with(['o', 'O'])) || ["--rcfile", "--init-file"].contains(&word);
                let has_script = has_script || letters(word).contains('c') || word == "--command";
                State::Shell { text, has_script, reads_stdin: reads_stdin || letters(word).contains('s') }
            }
            State::Shell { has_script: true, .. } => {
                self.script.push_str(word);
                State::ScriptArguments
            }
            State::Shell { text, reads_stdin, .. } if reads_stdin || STDIN_PATHS.contains(&word) => {
                State::Shell { text, has_script: false, reads_stdin: true }
            }
            // It is a script's path, or the word before it was no shell, as a container of that name is not.
            State::Shell { .. } => argument(word, false),
            State::Ssh { .. } if is_option => {
                self.expects_value = ends_with_value_option(word, SSH_VALUE_OPTIONS);
                self.state
            }
            State::Ssh { has_destination: false } => State::Ssh { has_destination: true },
            State::Ssh { has_destination: true } => self.remote_word(word, 0),
            State::Remote { words } => self.remote_word(word, words),
            State::ScriptArguments | State::Inert => self.state,
        };
        self.expects_command |= !was_among_arguments && is_among(base_name(word), DASHED_TOOLS);
        // A `--` among the options of a shell or a wrapper says nothing about the program that comes after it.
        let ends_options = word == "--" && !std::mem::take(&mut self.expects_command);
        self.has_ended_options =
            was_among_arguments && self.is_among_arguments() && (self.has_ended_options || ends_options);
    }

    fn is_among_arguments(&self) -> bool {
        match self.state {
            State::Arguments { .. } | State::ScriptArguments | State::Remote { .. } | State::Inert => true,
            // With `-s`, the words after a shell's options are its script's.
            State::Shell { reads_stdin, has_script, .. } => reads_stdin && !has_script,
            State::Start | State::Wrapped(_) | State::Ssh { .. } => false,
        }
    }

    fn wrapper_option(&mut self, wrapper: Wrapper, word: &str) -> State {
        if wrapper.takes_script {
            if let Some(script) = word.strip_prefix("--command=") {
                self.script.push_str(script);
                return State::ScriptArguments;
            }
            if letters(word).ends_with('c') || word == "--command" {
                return State::Shell { text: ShellText::Script, has_script: true, reads_stdin: false };
            }
        }
        self.expects_value = match word.strip_prefix("--") {
            // For `systemd-run`, these two take no value.
            Some("user" | "wait") if wrapper.names == "systemd-run" => false,
            Some(name) => is_among(name, LONG_VALUE_OPTIONS),
            None => ends_with_value_option(word, wrapper.value_options),
        };
        // Once an option has named the user, `runuser` takes a command.
        let names_user = wrapper.takes_script && (word.starts_with("-u") || word.starts_with("--user"));
        State::Wrapped(if names_user { Wrapper { operands: 0, ..wrapper } } else { wrapper })
    }

    fn remote_word(&mut self, word: &str, earlier: usize) -> State {
        self.script.extend([word, " "]);
        State::Remote { words: earlier + 1 }
    }
}

/// The state after a word that stands where a program does.
fn program(word: &str, is_wrapped: bool) -> State {
    let name = base_name(word);
    match WRAPPERS.iter().find(|wrapper| is_among(name, wrapper.names)) {
        Some(wrapper) => State::Wrapped(*wrapper),
        None if is_among(name, INERT_PROGRAMS) => State::Inert,
        None if name == "ssh" => State::Ssh { has_destination: false },
        None if is_among(word, ". source") => argument("sh", false),
        None => argument(word, is_wrapped || is_among(name, CONTAINER_TOOLS)),
    }
}

/// The state after a word that may name a program, or may be data.
fn argument(word: &str, is_wrapped: bool) -> State {
    match is_shell(word) {
        Some(text) => State::Shell { text, has_script: false, reads_stdin: false },
        None if is_wrapped && is_among(base_name(word), "flock runuser ssh su") => program(word, true),
        None => State::Arguments { is_wrapped },
    }
}

/// The letters of a word such as `-euc`.
fn letters(word: &str) -> &str {
    word.strip_prefix('-').filter(|letters| !letters.starts_with('-')).unwrap_or_default()
}

/// Whether the next word is the value of this one's last letter. An earlier such letter would take the rest of the word.
fn ends_with_value_option(word: &str, value_options: &str) -> bool {
    let letters = letters(word);
    letters.find(|letter| value_options.contains(letter)).is_some_and(|at| at + 1 == letters.len())
}
