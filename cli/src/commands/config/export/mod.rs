//! Writes the stored definitions as files that apply as no change.
//!
//! Each is written to a hidden folder, read back and compared with what is stored. Only those that pass are moved into
//! place, so an export may lack a definition, and says so, but never has one that does something else.

mod document;
mod payload;

use std::fmt::Display;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use leasehand_client::Client;
use leasehand_model::syntax::check_name;
use serde_json::{Value, json};

use self::payload::Payloads;
use super::cluster::Cluster;
use super::folder::{self, File};
use super::item::{Item, Key, Kind};
use super::{about, normal, plan, refuse_all};
use crate::console::Tone;
use crate::context::Context;
use crate::definition::yaml;
use crate::exit::{self, Code, Failure};
use crate::{json, trigger, words};

pub async fn run(cx: &Context, dir: &Path, prune: bool) -> Result<Code, Failure> {
    let earlier = earlier_entries(dir, prune)?;
    let client = cx.connect().await?;
    let cluster = Cluster::list(&client).await?;
    if cluster.is_partial && prune {
        let problem = "a user with limits cannot read every definition, so --prune could delete the files of others";
        return Err(Failure::new(exit::Kind::Denied, problem));
    }
    fs::create_dir_all(dir).map_err(unwritable(dir))?;
    let staging = tempfile::Builder::new().prefix(".export-").tempdir_in(dir).map_err(unwritable(dir))?;
    let (mut written, mut problems) = (Vec::new(), Vec::new());
    for (key, stored) in cluster.stored.iter().filter(|(_, stored)| !cluster.is_anothers(stored)) {
        match write(&client, key, &stored.item, staging.path()).await {
            Ok(entries) => written.push((key, entries)),
            Err(failure) if matches!(failure.kind(), exit::Kind::Unavailable | exit::Kind::Disconnected) => {
                return Err(failure);
            }
            Err(failure) => {
                let message = failure.message().replace(&format!("{}/", staging.path().display()), "");
                problems.push((key, Failure::new(failure.kind(), format_args!("cannot export {key}: {message}"))));
            }
        }
    }
    if prune {
        // The file that is there may be the only one that the definition has.
        refuse_all(problems.drain(..).map(|(_, failure)| failure).collect())?;
    }
    for (index, path) in earlier.iter().enumerate() {
        fs::rename(path, staging.path().join(format!("pruned-{index}"))).map_err(unwritable(path))?;
    }
    for folder in Kind::ALL.map(|kind| dir.join(kind.folder())) {
        fs::create_dir_all(&folder).map_err(unwritable(&folder))?;
    }
    for entry in written.iter().flat_map(|(_, entries)| entries) {
        fs::rename(staging.path().join(entry), dir.join(entry)).map_err(unwritable(&dir.join(entry)))?;
    }
    for files in written.iter().filter_map(|(_, entries)| entries.get(1)) {
        trigger::warn(&cx.console, payload::git_warning(&dir.join(files)).as_slice());
    }
    if cluster.is_partial {
        cx.console.note(Tone::Warning, "you have limits, so this has only your own runbooks, schedules and rules");
    }
    report(cx, dir, &written, &problems);
    Ok(if problems.is_empty() { Code::Success } else { Code::Failed })
}

/// What the folders of the kinds hold already, which only `--prune` may replace.
fn earlier_entries(dir: &Path, prune: bool) -> Result<Vec<PathBuf>, Failure> {
    let mut entries = Vec::new();
    for folder in Kind::ALL.map(|kind| dir.join(kind.folder())) {
        if folder.is_symlink() {
            let problem =
                format!("{} is a link, and export writes only inside the folder that you name", folder.display());
            return Err(Failure::invalid(problem));
        } else if folder.exists() {
            entries.extend(folder::entries(&folder)?);
        }
    }
    match entries.first() {
        Some(path) if !prune => Err(Failure::invalid(format_args!(
            "{} exists already; export to a new folder, or add --prune to delete what {}/ hold",
            path.display(),
            Kind::ALL.map(Kind::folder).join("/, ")
        ))),
        _ => Ok(entries),
    }
}

/// Writes a definition's file, and the folder of its scripts and trees if it has any. Their paths within `staging` are
/// returned in that order.
async fn write(client: &Client, key: &Key, item: &Item, staging: &Path) -> Result<Vec<PathBuf>, Failure> {
    // A controller has checked it too, and here it becomes part of a path.
    check_name(key.kind.noun(), &key.name)?;
    // A hidden file would not be read. No name has a `+`.
    let stem = if key.name.starts_with('.') { format!("+{}", key.name) } else { key.name.clone() };
    let folder = Path::new(key.kind.folder());
    let (file, files) = (folder.join(format!("{stem}.yaml")), folder.join(format!("{stem}.files")));
    let (path, payloads) = (staging.join(&file), staging.join(&files));
    fs::create_dir_all(staging.join(folder)).map_err(unwritable(staging))?;
    // On a file system that ignores letter case, two names can come to one file.
    fs::File::create_new(&path).map_err(unwritable(&path))?;
    let tree = document::of(item, &Payloads { client, dir: &payloads }).await?;
    let attempt = async |text: Result<String, Failure>| {
        fs::write(&path, text?).map_err(unwritable(&path))?;
        let file = File::load(key.kind, &path).await.map_err(|it| about("its file would be refused", it))?;
        if normal::are_same(item, &file.item) {
            return Ok(());
        }
        let diff = plan::diff(Some(item), Some(&file.item));
        Err(Failure::invalid(format_args!("no file can say this; the nearest differs in\n{}", diff.trim_end())))
    };
    if let Err(failure) = attempt(yaml::readable(&tree)).await {
        attempt(yaml::quoted(&tree)).await.map_err(|_| failure)?;
    }
    Ok([file].into_iter().chain(payloads.exists().then_some(files)).collect())
}

fn report(cx: &Context, dir: &Path, written: &[(&Key, Vec<PathBuf>)], problems: &[(&Key, Failure)]) {
    problems.iter().for_each(|(_, failure)| failure.report(&cx.console, false));
    let with = |key: &Key, name: &str, text: &dyn Display| {
        let mut view = plan::key_json(key);
        view[name] = text.to_string().into();
        view
    };
    if cx.json {
        let files = written.iter().map(|(key, entries)| with(key, "file", &dir.join(&entries[0]).display()));
        let failed = problems.iter().map(|(key, failure)| with(key, "error", &failure.message()));
        return json::print(
            &cx.console,
            &json!({"written": Value::from_iter(files), "failed": Value::from_iter(failed)}),
        );
    }
    let left_out = if problems.is_empty() { String::new() } else { format!(", and left out {}", problems.len()) };
    cx.console.say(format_args!("wrote {} to {}{left_out}", words::count(written.len(), "definition"), dir.display()));
}

fn unwritable(path: &Path) -> impl FnOnce(io::Error) -> Failure {
    move |cause| Failure::invalid(format_args!("cannot write {}: {cause}", path.display()))
}
