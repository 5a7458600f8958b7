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

    #[test]
    fn global_options_go_anywhere_but_among_the_programs_arguments() {
        let json = |line: &str| Cli::parse_from(line.split(' ')).global.json;
        assert!(json("leasehand --json dev run all -- id") && json("leasehand dev run all --json -- id"));
        assert!(!json("leasehand dev run all -- id --json"));
    }
}
