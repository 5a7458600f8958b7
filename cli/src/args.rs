//! The top of the command line. Each command's own options are in its module.

use clap::{Parser, Subcommand};

use crate::commands::{self, ClientCommand};
use crate::context::Global;

const EXAMPLES: &str = "\
Examples:
  leasehand dev --hosts 3 run all -- uname -a
  leasehand run 'web-*&env=prod' --batch 1,25% -- systemctl restart app
  leasehand why last

Exit codes:
  0  every job succeeded, or the command did its work
  1  a job failed, timed out or was cancelled
  2  bad usage or input, or no host matched; nothing ran
  3  a host was lost or unreachable
  4  no controller answered, or it denied the request; nothing ran
  5  contact was lost after submitting; the run may be going on";

/// Remote execution for fleets
#[derive(Parser)]
#[command(name = "leasehand", version, after_help = EXAMPLES, max_term_width = 120)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub global: Global,
}

#[derive(Subcommand)]
#[cfg_attr(not(server), expect(clippy::large_enum_variant, reason = "a process has one"))]
pub enum Command {
    #[command(flatten)]
    Client(ClientCommand),
    Validate(commands::config::validate::Args),
    #[cfg_attr(not(server), command(hide = true))]
    Dev(commands::dev::Args),
    #[cfg_attr(not(server), command(hide = true))]
    Init(commands::init::Args),
    #[cfg_attr(not(server), command(hide = true))]
    Controller(commands::controller::Args),
    #[cfg_attr(not(server), command(hide = true))]
    Agent(commands::agent::Args),
    #[cfg_attr(not(server), command(hide = true))]
    Restore(commands::restore::Args),
    #[cfg_attr(not(server), command(hide = true))]
    Ca(commands::ca::Args),
    Completions(commands::completions::Args),
    Manuals(commands::manuals::Args),
    Bridge(commands::bridge::Args),
}

impl Command {
    /// Whether standard output is JSON even without `--json`.
    pub fn streams_json(&self) -> bool {
        self.client().and_then(ClientCommand::view).is_some_and(|view| view.json_lines)
    }

    /// The command that calls a controller, whether it stands alone or after `dev`.
    pub fn client(&self) -> Option<&ClientCommand> {
        match self {
            Command::Client(command) => Some(command),
            #[cfg(server)]
            Command::Dev(args) => args.command.as_ref(),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    fn walk(command: &clap::Command, visit: &mut impl FnMut(&clap::Command)) {
        visit(command);
        command.get_subcommands().for_each(|command| walk(command, visit));
    }

    #[test]
    fn the_command_line_is_consistent() {
        Cli::command().debug_assert();
    }

    #[test]
    fn every_command_has_examples_and_every_example_parses() {
        walk(&Cli::command(), &mut |command| {
            let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            let examples: Vec<_> = help.lines().filter_map(|line| line.strip_prefix("  leasehand ")).collect();
            assert!(!examples.is_empty(), "{} has no example", command.get_name());
            for example in examples.into_iter().filter(|example| !example.contains("--config")) {
                let unredirected = example.split(" > ").next().unwrap();
                // Odd pieces are those in single quotes.
                let words = unredirected.split('\'').enumerate().flat_map(|(index, piece)| {
                    if index % 2 == 1 { vec![piece] } else { piece.split_whitespace().collect() }
                });
                if let Err(error) = Cli::try_parse_from(["leasehand"].into_iter().chain(words)) {
                    panic!("{example}: {error}");
                }
            }
        });
    }

    /// The README and each page of the manual.
    #[cfg(feature = "server")]
    fn pages() -> Vec<(std::path::PathBuf, String)> {
        let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
        let paths = std::fs::read_dir(root.join("docs")).unwrap().map(|entry| entry.unwrap().path());
        let paths = paths.filter(|path| path.extension().is_some_and(|kind| kind == "md"));
        paths
            .chain([root.join("README.md")])
            .map(|path| (path.clone(), std::fs::read_to_string(path).unwrap()))
            .collect()
    }

    #[cfg(feature = "server")]
    #[test]
    fn every_command_in_the_manual_parses() {
        let (mut count, mut mistakes) = (0, Vec::new());
        for (path, page) in pages() {
            let page = page.replace("\\\n", "").replace("; echo", " && echo");
            let blocks = page.split("```").filter(|block| block.starts_with("sh\n") || block.starts_with("console\n"));
            for words in blocks.flat_map(str::lines).filter_map(shlex::split) {
                let is_end = |word: &String| ["|", "&&", "&"].contains(&&**word) || word.starts_with(['<', '>']);
                for command in words.split(is_end) {
                    let first = command.iter().position(|word| !["$", "sudo"].contains(&&**word));
                    let Some(command) = first.map(|first| &command[first..]).filter(|it| it[0] == "leasehand") else {
                        continue;
                    };
                    // A synopsis is no command, and `--config` needs its file.
                    if command.iter().any(|word| word.starts_with("[--") || word == "--config") {
                        continue;
                    }
                    count += 1;
                    let error = Cli::try_parse_from(command).err().filter(clap::Error::use_stderr);
                    mistakes.extend(error.map(|error| format!("{}: {command:?}: {error}", path.display())));
                }
            }
        }
        assert!(count > 100 && mistakes.is_empty(), "of {count}:\n{}", mistakes.join("\n"));
    }

    #[cfg(feature = "server")]
    #[test]
    fn the_manual_names_every_option() {
        let (manual, mut missing) = (String::from_iter(pages().into_iter().map(|(_, page)| page)), Vec::new());
        let words = std::collections::BTreeSet::from_iter(manual.split(|c: char| !c.is_alphanumeric() && c != '-'));
        walk(&Cli::command(), &mut |command| {
            let shown = command.get_arguments().filter(|option| !command.is_hide_set() && !option.is_hide_set());
            let is_named = |option: &&clap::Arg| {
                let short = option.get_short().map(|short| format!("-{short}"));
                option
                    .get_long()
                    .map(|long| format!("--{long}"))
                    .into_iter()
                    .chain(short)
                    .any(|it| words.contains(&*it))
            };
            let unnamed = shown.filter(|option| !option.is_positional() && !is_named(option));
            missing.extend(unnamed.map(|option| format!("{} {option}", command.get_name(), option = option.get_id())));
        });
        assert_eq!(missing, [""; 0]);
    }

    #[test]
    fn global_options_go_anywhere_but_among_the_programs_arguments() {
        let json = |line: &str| Cli::parse_from(line.split(' ')).global.json;
        assert!(json("leasehand --json dev run all -- id") && json("leasehand dev run all --json -- id"));
        assert!(!json("leasehand dev run all -- id --json"));
    }
}
