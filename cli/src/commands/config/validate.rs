//! `leasehand validate`: checks files of every kind, with no cluster.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use clap::ValueHint;
use leasehand_client::files::{self, Checked};
use serde_json::{Value, json};

use super::folder::{self, Parts};
use super::item::Kind;
use crate::context::Context;
use crate::exit::{Code, Failure};
use crate::{json, trigger, words};

const EXAMPLES: &str = "\
Examples:
  leasehand validate release.yaml
  leasehand validate fleet examples

It exits 2 if any file is bad. Hosts, users and secrets are checked only when a cluster gets the file.";

/// Check workflow, runbook, schedule, rule, notifier, policy and budget files; needs no cluster
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Files, or folders in which to find *.yaml and *.yml at any depth
    #[arg(required = true, value_name = "PATH", value_hint = ValueHint::AnyPath)]
    paths: Vec<PathBuf>,
}

type Verdict = Result<Checked, Failure>;

pub fn run(cx: &Context, args: &Args) -> Result<Code, Failure> {
    let mut verdicts = BTreeMap::new();
    for path in &args.paths {
        if !path.is_dir() {
            verdicts.insert(path.clone(), check(path));
        } else if check_below(path, &mut verdicts) == 0 {
            let problem = format!("{} has no file that ends in .yaml or .yml", path.display());
            verdicts.insert(path.clone(), Err(Failure::invalid(problem)));
        }
    }
    let mut parts = Parts::default();
    for (path, checked) in verdicts.iter().filter_map(|(path, verdict)| Some((path, verdict.as_ref().ok()?))) {
        parts.add(path, checked.paths.clone());
    }
    // A workflow has been checked with the file that names it, and a synced file is none of ours.
    verdicts.retain(|path, _| !parts.contains(path));
    check_names(&mut verdicts);
    report(cx, &verdicts);
    Ok(if verdicts.values().all(Result::is_ok) { Code::Success } else { Code::BadInput })
}

fn check(path: &Path) -> Verdict {
    let mut checked = files::check(path)?;
    if checked.kind == "notifier" {
        checked.warnings.extend(leasehand_model::notify::try_body(&files::load_notifier(path)?));
    }
    Ok(checked)
}

/// Returns how many verdicts it has given. It enters no link to a folder, which could lead in a circle.
fn check_below(dir: &Path, verdicts: &mut BTreeMap<PathBuf, Verdict>) -> usize {
    let entries = match folder::entries(dir) {
        Ok(entries) => entries,
        Err(failure) => {
            verdicts.insert(dir.to_owned(), Err(failure));
            return 1;
        }
    };
    let mut count = 0;
    for path in entries {
        if folder::is_yaml(&path) {
            verdicts.insert(path.clone(), check(&path));
            count += 1;
        } else if path.is_dir() && !path.is_symlink() {
            count += check_below(&path, verdicts);
        }
    }
    count
}

/// Refuses a second definition of one name in the folder of its kind, as `config apply` would.
fn check_names(verdicts: &mut BTreeMap<PathBuf, Verdict>) {
    let mut firsts = BTreeMap::new();
    for (path, verdict) in verdicts {
        let (Ok(Checked { kind, name, .. }), Some(dir)) = (&*verdict, path.parent()) else { continue };
        let first = *firsts.entry((dir, name.clone())).or_insert(path);
        if first != path && Kind::ALL.iter().any(|kind| dir.ends_with(kind.folder())) {
            *verdict = Err(folder::named_twice(path, format_args!("{kind} {name}"), first));
        }
    }
}

fn report(cx: &Context, verdicts: &BTreeMap<PathBuf, Verdict>) {
    for (path, verdict) in verdicts {
        match verdict {
            Ok(Checked { kind, name, warnings, .. }) => {
                let located = warnings.iter().map(|warning| format!("{}: {warning}", path.display()));
                trigger::warn(&cx.console, &Vec::from_iter(located));
                if !cx.json {
                    cx.console.say(format_args!("{}: {kind} {name}", path.display()));
                }
            }
            Err(failure) => failure.report(&cx.console, false),
        }
    }
    if cx.json {
        return json::print(&cx.console, &Value::from_iter(verdicts.iter().map(|(path, it)| to_json(path, it))));
    }
    let (all, bad) = (words::count(verdicts.len(), "file"), verdicts.values().filter(|it| it.is_err()).count());
    cx.console.say(format_args!("checked {all}; {} bad", if bad == 0 { "none".to_owned() } else { bad.to_string() }));
}

fn to_json(path: &Path, verdict: &Verdict) -> Value {
    let checked = verdict.as_ref().ok();
    json!({
        "file": path.display().to_string(), "valid": checked.is_some(), "kind": checked.map(|it| it.kind),
        "name": checked.map(|it| &it.name), "warnings": checked.map_or(&[][..], |it| &it.warnings),
        "error": verdict.as_ref().err().map(Failure::message),
    })
}
