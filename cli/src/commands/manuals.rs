//! `leasehand manuals`: writes the man pages and completion scripts of both binaries, for packagers.

use std::io;
use std::path::{Path, PathBuf};

use clap::Command;
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};

use crate::exit::{Code, Failure};

const EXAMPLES: &str = "\
Examples:
  leasehand manuals share";

/// Write man pages and completions to DIR/leasehand and DIR/leasehand-agent, each laid out as /usr/share is
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, hide = true)]
pub struct Args {
    /// Where to write
    dir: PathBuf,
}

pub fn run(args: &Args, cli: Command) -> Result<Code, Failure> {
    let commands = [
        cli,
        #[cfg(server)]
        <leasehand_agent::Cli as clap::CommandFactory>::command(),
    ];
    for command in commands {
        let share = args.dir.join(command.get_name());
        write_share(command, &share)
            .map_err(|error| Failure::invalid(format_args!("cannot write to {}: {error}", share.display())))?;
    }
    Ok(Code::Success)
}

fn write_share(command: Command, share: &Path) -> io::Result<()> {
    let name = command.get_name().to_owned();
    for (shell, path) in [
        (Shell::Bash, format!("bash-completion/completions/{name}")),
        (Shell::Zsh, format!("zsh/vendor-completions/_{name}")),
        (Shell::Fish, format!("fish/vendor_completions.d/{name}.fish")),
    ] {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut command.clone(), &name, &mut script);
        write(&share.join(path), &script)?;
    }
    let mut command = command.disable_help_subcommand(true);
    command.build();
    write_pages(&command, &share.join("man/man1"))
}

fn write_pages(command: &Command, dir: &Path) -> io::Result<()> {
    let name = command.get_display_name().unwrap_or(command.get_name());
    // The subcommands of `dev` are those of `leasehand` again.
    let has_pages_below = command.has_subcommands() && command.get_name() != "dev";
    let source = concat!("Leasehand ", env!("CARGO_PKG_VERSION"));
    let man =
        Man::new(command.clone()).title(name.to_uppercase()).date("\"\"").source(source).manual("Leasehand Manual");
    let mut page = Vec::new();
    man.render_title(&mut page)?;
    // A flag must not be split at the end of a line.
    page.extend(b".nr HY 0\n.nh\n");
    man.render_name_section(&mut page)?;
    man.render_synopsis_section(&mut page)?;
    man.render_description_section(&mut page)?;
    man.render_options_section(&mut page)?;
    if has_pages_below {
        man.render_subcommands_section(&mut page)?;
    }
    closing_sections(command).to_writer(&mut page)?;
    write(&dir.join(format!("{name}.1")), &page)?;
    // The page of `leasehand agent` would take the name of the agent's own.
    let mut below =
        command.get_subcommands().filter(|it| has_pages_below && !it.is_hide_set() && it.get_name() != "agent");
    below.try_for_each(|subcommand| write_pages(subcommand, dir))
}

/// The text that follows the options in `--help`, with its layout kept, and the variables that stand for flags.
fn closing_sections(command: &Command) -> Roff {
    let mut roff = Roff::new();
    let after = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    for paragraph in after.split("\n\n") {
        let mut lines = paragraph.lines().peekable();
        match lines.next_if(|line| line.ends_with(':') && line.split(' ').count() <= 2) {
            Some(heading) => roff.control("SH", [heading.trim_end_matches(':').to_uppercase().as_str()]),
            None => roff.control("PP", []),
        };
        for line in lines {
            match line.strip_prefix("  ") {
                Some(example) => roff.control("nf", []).text([roman(example)]).control("fi", []),
                None => roff.text([roman(line)]),
            };
        }
    }
    let variables = command.get_arguments().filter_map(|arg| Some((arg.get_env()?.to_str()?, arg.get_long()?)));
    for (index, (variable, flag)) in variables.enumerate() {
        if index == 0 {
            roff.control("SH", ["ENVIRONMENT"]);
        }
        roff.control("TP", []).text([bold(variable)]).text([roman("Stands for "), bold(format!("--{flag}"))]);
    }
    roff
}

fn write(path: &Path, bytes: &[u8]) -> io::Result<()> {
    path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
    std::fs::write(path, bytes)
}
