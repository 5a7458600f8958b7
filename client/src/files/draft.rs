//! A file that has been read, and the upload of the local files that it names.

use std::path::PathBuf;

use leasehand_model::{Action, Source, Upload, Workflow};

use super::names::Names;
use crate::{Client, Error, Result, SourceOptions};

/// A checked workflow, schedule or rule whose scripts and sync sources are still local files.
#[derive(Clone, Debug)]
pub struct Draft<T> {
    value: T,
    locals: Vec<Local>,
    workflow: fn(&mut T) -> &mut Workflow,
}

/// The local files of one step: one path, or one for each loop item.
#[derive(Clone, Debug)]
pub struct Local {
    pub step: usize,
    pub paths: Vec<PathBuf>,
    pub kind: Kind,
}

#[derive(Clone, Debug)]
pub enum Kind {
    Script,
    /// With `names`, its templates must be translated.
    Sync {
        template: bool,
        names: Option<Names>,
    },
}

impl<T> Draft<T> {
    pub(super) fn new(value: T, locals: Vec<Local>, workflow: fn(&mut T) -> &mut Workflow) -> Draft<T> {
        Draft { value, locals, workflow }
    }

    /// The value with stand-ins for its local files. It is for plans, which need no upload, and not for submitting.
    pub fn preview(&self) -> T
    where
        T: Clone,
    {
        self.value.clone()
    }
}

impl Client {
    /// Reads and uploads a draft's local files. Later changes to them do not reach the value that this gives.
    pub async fn freeze<T>(&self, draft: Draft<T>) -> Result<T> {
        let Draft { mut value, locals, workflow } = draft;
        let mut steps: Vec<_> = workflow(&mut value).all_steps_mut().collect();
        for Local { step, paths, kind } in locals {
            match (&mut steps[step].action, kind) {
                (Action::Script(script), Kind::Script) => {
                    for path in paths {
                        script.per_item.push(self.content_from_file(path).await?);
                    }
                    if script.per_item.len() == 1 {
                        script.content = script.per_item.remove(0);
                    }
                }
                (Action::Sync(sync), Kind::Sync { template, names }) => {
                    let options = SourceOptions { excludes: sync.excludes.clone(), template };
                    sync.sources.clear();
                    for path in paths {
                        let mut source =
                            self.source_following(&path, &options, sync.follow_unsafe_links, |_| {}).await?;
                        if let Some(names) = &names {
                            for text in source.templates.values_mut() {
                                let fault = |fault| Error::Invalid(format!("template {}: {fault}", path.display()));
                                *text = names.translate(text, false).map_err(fault)?;
                            }
                        }
                        sync.sources.push(source);
                    }
                }
                _ => unreachable!("a step's local files are of its own kind"),
            }
        }
        Ok(value)
    }
}

/// Takes the place of a source until it is uploaded.
pub fn stand_in() -> Source {
    let mut source = Source::default();
    source.tree = Upload::new("0".repeat(64), 0);
    source
}
