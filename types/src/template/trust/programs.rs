//! What is known of programs by their names: which are shells, which run another command, and which run none.

use super::shell::ShellText;

const POSIX_SHELLS: [&str; 9] = ["sh", "ash", "bash", "dash", "ksh", "ksh93", "mksh", "rbash", "zsh"];
const OTHER_SHELLS: [&str; 3] = ["csh", "fish", "tcsh"];
pub const STDIN_PATHS: [&str; 3] = ["/dev/stdin", "/dev/fd/0", "/proc/self/fd/0"];

/// The programs, and the words of a shell, whose arguments are followed as far as the command that they run.
pub const WRAPPERS: &[Wrapper] = &[
    wrapper("! { builtin busybox do elif else eval if nohup setsid then until while", ""),
    wrapper("command", "vV"),
    wrapper("env", "Cu"),
    wrapper("exec", "a"),
    wrapper("ionice", "cnpPu"),
    wrapper("nice", "n"),
    wrapper("setpriv", ""),
    wrapper("sshpass", "dfpP"),
    wrapper("stdbuf", "eio"),
    wrapper("time", "fo"),
    wrapper("watch", "nq"),
    wrapper("xargs", "adEILnPs"),
    Wrapper { operands: 1, ..wrapper("chrt taskset timeout", "ks") },
    Wrapper { operands: 1, takes_script: true, ..wrapper("flock", "Ew") },
    Wrapper { starts_shell: true, ..wrapper("doas sudo", "CDgpRrTtUu") },
    Wrapper { starts_shell: true, ..wrapper("nsenter unshare", "GSt") },
    Wrapper { starts_shell: true, ..wrapper("systemd-run", "EHMpu") },
    Wrapper { operands: 1, starts_shell: true, ..wrapper("chroot", "") },
    Wrapper { operands: usize::MAX, takes_script: true, starts_shell: true, ..wrapper("runuser su", "gGsuw") },
];
/// The long options of wrappers whose value may be the next word.
pub const LONG_VALUE_OPTIONS: &str = "adjustment arg-file chdir class classdata delimiter description gid group groups \
    interval kill-after machine max-args max-procs on-active on-calendar prompt property regid reuid setenv shell \
    signal slice target timeout uid unit unset user userspec wait working-directory";
/// Programs that run a command which may start at any of their arguments.
pub const CONTAINER_TOOLS: &str = "docker incus kubectl lxc podman";
/// Those of them whose command comes after a `--`, and has options of its own.
pub const DASHED_TOOLS: &str = "incus kubectl lxc";
/// Programs that run none of their arguments, even one that is the name of a shell.
pub const INERT_PROGRAMS: &str = "[ apt apt-get cat chsh dnf dpkg echo grep journalctl logger ls pgrep pkill printf rpm \
    service systemctl test type ufw useradd usermod which yum";
/// The options of ssh that take a value.
pub const SSH_VALUE_OPTIONS: &str = "BbcDEeFIiJLlmOoPpQRSWw";

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Wrapper {
    pub names: &'static str,
    /// The letters of its options that take a value.
    pub value_options: &'static str,
    /// How many more words, other than options, come before the command.
    pub operands: usize,
    /// It gives the word after `-c` to a shell.
    pub takes_script: bool,
    /// With no command, it may start a shell.
    pub starts_shell: bool,
}

/// What a program reads as its script, if it is a shell.
pub fn is_shell(program: &str) -> Option<ShellText> {
    match base_name(program) {
        name if POSIX_SHELLS.contains(&name) => Some(ShellText::Script),
        name if OTHER_SHELLS.contains(&name) => Some(ShellText::Foreign),
        _ => None,
    }
}

/// Only the start of the word is searched, because this is asked for each value in a word of any length.
pub fn is_assignment(word: &str) -> bool {
    let is_in_name = |byte: &u8| byte.is_ascii_alphanumeric() || b"_+[]".contains(byte);
    word.bytes().take(256).find(|byte| !is_in_name(byte)) == Some(b'=')
}

pub fn base_name(program: &str) -> &str {
    program.rsplit('/').next().unwrap_or_default()
}

const fn wrapper(names: &'static str, value_options: &'static str) -> Wrapper {
    Wrapper { names, value_options, operands: 0, takes_script: false, starts_shell: false }
}

pub fn is_among(name: &str, names: &str) -> bool {
    names.split(' ').any(|known| known == name)
}
