//! Keeps text from events, hosts and runbooks' callers from becoming shell code, or leaving the directory that a path
//! names. `caller` has the further rules for the last of those.
//!
//! `taint` finds the expressions of a template that may hold such text. A *guarded* compilation wraps them in the filters
//! of `trace`. [`check`] then knows which parts of the output came from where, and judges each in its surroundings. That
//! output is thrown away: the job gets the ordinary expansion, so the guard can refuse a text but never alter one.

mod caller;
mod command;
mod echo;
mod programs;
mod reread;
mod shell;
mod sources;
mod taint;
pub mod trace;

use minijinja::value::Object;

pub use self::caller::CallerText;
pub use self::command::{Argument, CommandLine, Role};
pub use self::echo::Hazards;
pub(crate) use self::shell::ShellText;
use self::shell::{Finding, Word};
pub use self::sources::{Sources, Taint};
pub use self::taint::Taints;
use self::trace::Insertion;
use super::{Meter, tag_at};
use crate::admission::clipped;

/// How many scripts within scripts are searched for a shell that reads the standard input.
const MAX_SCRIPT_DEPTH: usize = 4;
/// The meter's units for reading a byte of shell code.
const LEXING_COST: u64 = 2;

/// What a text is for, which decides what untrusted text may do in it.
#[derive(Clone, Copy, Debug)]
pub enum Guard<'a> {
    Shell(ShellText),
    /// A word of the command of `ssh`, which the remote shell reads joined with those before and after it.
    Remote {
        before: &'a [String],
        after: &'a [String],
    },
    /// The standard input of this command, which is code if a shell reads it.
    Input(&'a CommandLine),
    Path,
    /// The word that names a command's program.
    Program,
    /// The host that `ssh` connects to. An option in its place can name a command to run.
    Destination,
    /// The setting of this name. No value is out of place, and rights are checked when the job starts, so this only
    /// gives a warning. A runbook's input must have limits to stand here.
    Account(&'static str),
    /// Any other word of a command. It confines only a caller's text.
    Argument(Argument),
    /// A choice of hosts. It confines only a caller's text, since an event's is held to names as it is inserted.
    Target,
}

/// A part of a text that is out of place, what it would do, and the remedy.
type Breach<'i> = (&'i Insertion, &'static str, &'static str);

/// What decides, for the jobs of one step, how far a text is trusted.
#[derive(Clone, Copy, Debug, Default)]
pub struct Exposure {
    /// `item` is a part of an event.
    pub item_is_from_event: bool,
    /// The job runs on another host than the one whose facts and outputs it sees.
    pub is_delegated: bool,
    /// What a runbook's caller has typed, if the step reads the outputs of one that was given their text.
    pub echoes: Hazards,
}

/// An expression whose value may be untrusted.
#[derive(Clone, Copy, Debug)]
pub struct Site {
    pub taint: Taint,
    /// A position within its tag, in bytes from the start of the source.
    pub offset: usize,
}

impl Object for Site {}

impl<'a> Guard<'a> {
    pub fn is_only_for_callers(self) -> bool {
        matches!(self, Guard::Argument(_) | Guard::Target)
    }

    /// Whether this template is shell code in which `quote` does not protect a caller's text.
    pub fn may_reread(self, source: &str, meter: &Meter) -> bool {
        let script = match self {
            Guard::Shell(_) | Guard::Input(_) => source.to_owned(),
            Guard::Remote { before, after } => format!("{} {source} {}", before.join(" "), after.join(" ")),
            _ => return false,
        };
        meter.charge(LEXING_COST * script.len() as u64);
        shell::may_reread(&script)
    }

    /// Decides what an [`Input`](Self::Input) is for. Returns `None` if it is only data.
    pub fn resolve(self, meter: &Meter) -> Option<Guard<'a>> {
        let Guard::Input(command) = self else { return Some(self) };
        meter.charge(LEXING_COST * (MAX_SCRIPT_DEPTH * command.script_len()) as u64);
        command.stdin_reader(MAX_SCRIPT_DEPTH).map(Guard::Shell)
    }
}

impl Exposure {
    fn untrusted(self, site: &Site) -> Taint {
        site.taint.only(Sources::untrusted(self.item_is_from_event))
    }

    /// A host may name a path or a program of its own, as `mktemp` does. Nothing else may.
    fn is_foreign(self, site: &Site) -> bool {
        self.is_delegated || self.untrusted(site).all().has_event() || site.taint.all().has_caller()
    }
}

/// Judges the output of the guarded template that has just run.
pub(crate) fn check(guard: Guard, output: &str, source: &str, exposure: Exposure, meter: &Meter) -> Result<(), String> {
    let (text, mut insertions) = trace::finish(output).ok_or("the text holds a NUL character")?;
    meter.charge(text.len() as u64 / 2);
    echo::mark(&text, &mut insertions, exposure.echoes);
    let is_from_caller = |insertion: &Insertion| insertion.site.taint.all().has_caller();
    let is_negative = |insertion: &Insertion| text[insertion.range.clone()].parse().is_ok_and(f64::is_sign_negative);
    insertions.retain(|one| !exposure.untrusted(&one.site).is_trusted() || (is_from_caller(one) && is_negative(one)));
    let of_caller = Vec::from_iter(insertions.iter().filter(|insertion| is_from_caller(insertion)).cloned());
    let breach = find_breach(guard, &text, &insertions, exposure, meter);
    let Some((Insertion { range, site, .. }, harm, remedy)) =
        breach.or_else(|| caller::find_breach(guard, &text, &of_caller))
    else {
        return Ok(());
    };
    let sources = Some(site.taint.all()).filter(|sources| sources.has_caller());
    let origin = sources.unwrap_or(exposure.untrusted(site).all()).describe();
    let value = clipped(&text[range.clone()], 60);
    Err(format!("the text {value:?} from {origin} would {harm}, in `{}`; {remedy}", tag_at(source, site.offset)))
}

/// Applies the rules that hold for untrusted text from any source.
fn find_breach<'i>(
    guard: Guard,
    text: &str,
    insertions: &'i [Insertion],
    exposure: Exposure,
    meter: &Meter,
) -> Option<Breach<'i>> {
    // An empty value counts too, since it leaves the start of the text to what follows it.
    let leading = || insertions.iter().take_while(|insertion| insertion.range.start == 0);
    let foreign_start = leading().filter(|insertion| exposure.is_foreign(&insertion.site)).last();
    let in_script = |kind, before: &str, after: &str| {
        let script = [before, text, after].concat();
        meter.charge(LEXING_COST * script.len() as u64);
        let word = |one: &Insertion| Word {
            range: before.len() + one.range.start..before.len() + one.range.end,
            is_quoted: one.is_quoted,
            is_from_caller: one.site.taint.all().has_caller(),
        };
        let remedy = "pass it through `env`, or write `| quote` outside any quotes; `| safe` lets it be code";
        match shell::find_code(&script, kind, insertions.iter().map(word)) {
            Some(Finding::Code(index)) => (insertions.get(index), "become shell code", remedy),
            Some(Finding::Option(index)) => (insertions.get(index), caller::OPTION.0, caller::OPTION.1),
            Some(Finding::Reread(index)) => (insertions.get(index), "become shell code", caller::REREAD),
            None => (None, "", ""),
        }
    };
    let (culprit, harm, remedy) = match guard {
        Guard::Shell(kind) => in_script(kind, "", ""),
        Guard::Input(_) => in_script(ShellText::Script, "", ""),
        Guard::Remote { before, after } => {
            in_script(ShellText::Script, &(before.join(" ") + " "), &format!(" {}", after.join(" ")))
        }
        Guard::Program if foreign_start.is_some() => (foreign_start, "name the program", "`| safe` allows that"),
        Guard::Path | Guard::Program => {
            // The agent reads `~` and `~NAME` as a home directory.
            let absolute = foreign_start.filter(|_| text.starts_with(['/', '~']));
            (
                absolute.or_else(|| find_parent(text, &['/'], insertions)),
                "leave the path's directory",
                "`| safe` allows that",
            )
        }
        Guard::Destination => {
            (leading().last().filter(|_| text.starts_with('-')), "be an option of ssh", "`| safe` allows that")
        }
        Guard::Account(_) | Guard::Argument(_) | Guard::Target => return None,
    };
    Some((culprit?, harm, remedy))
}

/// Tells the author of a template about a site at which [`check`] could fail a job. `may_reread` is what
/// [`Guard::may_reread`] says of the source.
pub(crate) fn warning(guard: Guard, site: &Site, source: &str, exposure: Exposure, may_reread: bool) -> Option<String> {
    let taint = exposure.untrusted(site);
    let consequence = match guard {
        _ if taint.is_trusted() || (guard.is_only_for_callers() && !taint.all().has_caller()) => return None,
        _ if may_reread && taint.all().has_caller() => {
            "shell code that may read its words again, so a value that needs quotes fails, even with `| quote`; give \
             the input `choices`, or a strict `pattern` and `| safe`"
        }
        Guard::Shell(_) | Guard::Remote { .. } | Guard::Input(_) if taint.is_quoted() => return None,
        Guard::Shell(_) | Guard::Remote { .. } | Guard::Input(_) => {
            "shell code, and a job whose value would be code fails; pass it through `env`, or write `| quote`, or \
             `| safe` if it is meant to be code"
        }
        Guard::Path | Guard::Program if !exposure.is_foreign(site) => {
            "a path; a job whose value makes a `..` fails, but a value that starts the path can name any file; \
             `| safe` allows any value"
        }
        Guard::Path => "a path, and a job whose value would leave the directory fails; `| safe` allows any value",
        Guard::Program => {
            "a program's name, and a job whose value could name any program fails; `| safe` allows any value"
        }
        Guard::Destination => "ssh's destination, and a job whose value is an option fails; `| safe` allows any value",
        Guard::Argument(Argument::Word | Argument::Operand | Argument::Privilege) => return None,
        Guard::Argument(Argument::ScriptPath) => {
            "the path of a shell's script, and a value that could name any script fails; `| safe` allows any value"
        }
        Guard::Argument(Argument::SshOption) => {
            "ssh's options, where any value but a number fails; give the input `choices`, or write `| safe`"
        }
        Guard::Target => {
            "a target, so it can name any host within the owner's rights; give the input `type: host` and `within`"
        }
        Guard::Account(key) => &format!("`{key}`, so it can choose any, even root; write `| safe` if that is meant"),
    };
    Some(format!("`{}` puts text from {} into {consequence}", tag_at(source, site.offset), taint.all().describe()))
}

/// The first insertion that has a share in a `..` of the path, or in a separator next to one.
fn find_parent<'i>(path: &str, separators: &[char], insertions: &'i [Insertion]) -> Option<&'i Insertion> {
    let mut start = 0;
    path.split(separators).find_map(|part| {
        let (from, to) = (start, start + part.len());
        start = to + 1;
        if part != ".." {
            return None;
        }
        let first = insertions.partition_point(|insertion| insertion.range.end < from);
        insertions.get(first).filter(|insertion| insertion.range.start <= to)
    })
}

#[cfg(test)]
mod tests;
