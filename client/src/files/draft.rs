//! A file that has been read, and the upload of the local files that it names.

use std::path::PathBuf;

use leasehand_types::expansion::escape;
use leasehand_types::{Action, Content, Source, Upload, Workflow};

use super::names::Names;
use crate::{Client, Error, Result, SourceOptions, content, source};

/// A checked workflow, schedule, rule or runbook whose scripts and sync sources are still local files.
#[derive(Clone, Debug)]
pub struct Draft<T> {
    value: T,
    files: LocalFiles,
    workflow: fn(&mut T) -> &mut Workflow,
}

/// The files that belong to a definition, other than its own.
#[derive(Clone, Debug, Default)]
pub struct LocalFiles {
    /// The workflow files that it names or uses, which have been read already.
    pub included: Vec<PathBuf>,
    pub of_steps: Vec<Local>,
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
    Stdin,
    /// The project of a playbook, without what these patterns match.
    Project(Vec<String>),
    /// With `names`, its templates must be translated.
    Sync {
        template: bool,
        names: Option<Names>,
    },
}

impl LocalFiles {
    pub fn paths(&self) -> Vec<PathBuf> {
        self.included.iter().chain(self.of_steps.iter().flat_map(|local| &local.paths)).cloned().collect()
    }
}

impl<T> Draft<T> {
    pub(super) fn new(value: T, files: LocalFiles, workflow: fn(&mut T) -> &mut Workflow) -> Draft<T> {
        Draft { value, files, workflow }
    }

    /// The other files and folders that belong to it.
    #[doc(hidden)]
    pub fn paths(&self) -> Vec<PathBuf> {
        self.files.paths()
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
        draft.resolve(Some(self)).await
    }
}

impl<T> Draft<T> {
    /// The value that freezing would give, with nothing uploaded. It is only for comparing with a stored one.
    #[doc(hidden)]
    pub async fn digest(self) -> Result<T> {
        self.resolve(None).await
    }

    async fn resolve(self, client: Option<&Client>) -> Result<T> {
        let Draft { mut value, files, workflow } = self;
        let mut steps: Vec<_> = workflow(&mut value).all_steps_mut().collect();
        for Local { step, paths, kind } in files.of_steps {
            let step = &mut steps[step];
            match (&mut step.action, kind) {
                (_, Kind::Stdin) => {
                    for path in paths {
                        step.stdin = Some(verbatim(content::of_file(client, path).await?));
                    }
                }
                (Action::Script(script), Kind::Script) => {
                    for path in paths {
                        script.per_item.push(content::of_file(client, path).await?);
                    }
                    if script.per_item.len() == 1 {
                        script.content = script.per_item.remove(0);
                    }
                }
                (Action::Sync(sync), Kind::Sync { template, names }) => {
                    let options = SourceOptions { excludes: sync.excludes.clone(), template, checksum: sync.checksum };
                    sync.sources.clear();
                    for path in paths {
                        let mut source = source::of_path(client, &path, &options, sync.follow_unsafe_links).await?;
                        if let Some(names) = &names {
                            for text in source.templates.values_mut() {
                                let fault = |fault| Error::Invalid(format!("template {}: {fault}", path.display()));
                                *text = names.translate(text, false).map_err(fault)?;
                            }
                        }
                        sync.sources.push(source);
                    }
                }
                (Action::Playbook(playbook), Kind::Project(excludes)) => {
                    let options = SourceOptions { excludes, ..Default::default() };
                    for path in paths {
                        playbook.project = Some(source::of_path(client, &path, &options, false).await?.tree);
                    }
                }
                _ => unreachable!("a step's local files are of its own kind"),
            }
        }
        Ok(value)
    }
}

/// A small file is sent inline, where a controller would take its text for a template. This gives a template that
/// comes to that text.
fn verbatim(content: Content) -> Content {
    let Content::Inline(bytes) = &content else { return content };
    match str::from_utf8(bytes) {
        Ok(text) => Content::Inline(escape(text).into()),
        Err(_) => content,
    }
}

/// Takes the place of a source until it is uploaded.
pub fn stand_in() -> Source {
    let mut source = Source::default();
    source.tree = Upload::new("0".repeat(64), 0);
    source
}
