//! Reads what a run would do, with the scripts and files that its workflow names only by their digests.

use std::fmt::Write;
use std::path::{Path, PathBuf};

use leasehand_client::{Action, Bytes, Client, Content, ReviewedFile, ReviewedKind, RunId, Source, Step, Workflow};
use leasehand_model::syntax::format_size;
use serde_json::{Value, json};

use crate::definition;
use crate::exit::Failure;

/// How much content is read.
#[derive(Clone, Copy)]
pub struct Depth<'a> {
    /// The files of syncs whose content is wanted.
    pub files: &'a [PathBuf],
    pub max_size: u64,
}

/// The work of one run, as lines that can be shown and compared.
#[derive(Default)]
pub struct Work {
    /// Every setting of the workflow but the values of its inputs.
    pub definition: Vec<String>,
    texts: Vec<Text>,
    trees: Vec<Tree>,
}

/// A script, a standard input or a synced file.
struct Text {
    step: String,
    what: String,
    size: u64,
    /// None if it is larger than what is shown.
    content: Option<Bytes>,
}

/// One source of a sync, or the project of a playbook.
struct Tree {
    step: String,
    dest: String,
    files: Vec<ReviewedFile>,
}

impl Work {
    /// `run` is the one under review, through which its predecessor's uploads are read too.
    pub async fn read(client: &Client, run: RunId, workflow: &Workflow, depth: Depth<'_>) -> Result<Work, Failure> {
        let mut bare = workflow.clone();
        bare.inputs.clear();
        let mut work = Work { definition: definition::lines(&definition::workflow(bare)), ..Work::default() };
        for step in workflow.all_steps() {
            for (what, content) in contents(step) {
                let size = match content {
                    // The definition has it exactly.
                    Content::Inline(bytes) if str::from_utf8(bytes).is_ok() => continue,
                    Content::Inline(bytes) => bytes.len() as u64,
                    Content::Uploaded(upload) => upload.size,
                };
                let content =
                    if size <= depth.max_size { Some(client.reviewed_content(run, content).await?) } else { None };
                work.texts.push(Text { step: step.id.clone(), what, size, content });
            }
            if let Action::Playbook(playbook) = &step.action
                && let Some(tree) = &playbook.project
            {
                let mut source = Source::default();
                source.tree = tree.clone();
                let files = work.read_source(client, run, &step.id, &source, depth).await?;
                work.trees.push(Tree { step: step.id.clone(), dest: "its playbook's project".into(), files });
            }
            if let Action::Sync(sync) = &step.action {
                for source in &sync.sources {
                    let mut files = work.read_source(client, run, &step.id, source, depth).await?;
                    // The listing must have the mode that the host will give, which may be set-id where the source is not.
                    let is_regular = |file: &&mut ReviewedFile| {
                        !matches!(file.kind, ReviewedKind::Directory | ReviewedKind::Link(_))
                    };
                    files.iter_mut().filter(is_regular).for_each(|file| file.mode = sync.mode.unwrap_or(file.mode));
                    work.trees.push(Tree { step: step.id.clone(), dest: sync.dest.clone(), files });
                }
            }
        }
        Ok(work)
    }

    async fn read_source(
        &mut self,
        client: &Client,
        run: RunId,
        step: &str,
        source: &Source,
        depth: Depth<'_>,
    ) -> Result<Vec<ReviewedFile>, Failure> {
        let files = client.reviewed_files(run, source).await?;
        for file in files.iter().filter(|file| depth.files.contains(&file.path)) {
            if let ReviewedKind::File { size, .. } = file.kind {
                let content = if size <= depth.max_size { Some(client.reviewed_file(run, file).await?) } else { None };
                self.texts.push(Text { step: step.into(), what: format!("file {}", shown(&file.path)), size, content });
            }
        }
        Ok(files)
    }

    pub fn syncs(&self, path: &Path) -> bool {
        self.trees.iter().flat_map(|tree| &tree.files).any(|file| file.path == path)
    }

    /// How many texts are too large to be shown.
    pub fn withheld(&self) -> usize {
        self.texts.iter().filter(|text| text.content.is_none()).count()
    }

    /// What each sync sends, and then each text, whose every line is behind a bar.
    pub fn file_lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for Tree { step, dest, files } in &self.trees {
            lines.push(format!("step {step} syncs to {dest}:"));
            lines.extend(files.iter().map(file_line));
        }
        for Text { step, what, size, content } in &self.texts {
            let Some(content) = content else {
                lines.push(format!("step {step}, {what}: NOT SHOWN, because it takes {}", format_size(*size)));
                continue;
            };
            lines.push(format!("step {step}, {what}:"));
            lines.extend(decoded(content).split_terminator('\n').map(|line| format!("  | {line}")));
        }
        lines
    }

    pub fn texts_json(&self) -> Value {
        let text = |Text { step, what, size, content }: &Text| {
            let text = content.as_deref().map(decoded);
            json!({"step": step, "what": what, "size": size, "text": text})
        };
        self.texts.iter().map(text).collect()
    }

    pub fn files_json(&self) -> Value {
        let file = |tree: &Tree, file: &ReviewedFile| {
            let mut entry = match &file.kind {
                ReviewedKind::File { size, digest, .. } => json!({"kind": "file", "size": size, "digest": digest}),
                ReviewedKind::Link(target) => json!({"kind": "link", "target": shown(target)}),
                ReviewedKind::Directory => json!({"kind": "directory"}),
                _ => json!({"kind": "template"}),
            };
            entry["step"] = json!(tree.step);
            entry["dest"] = json!(tree.dest);
            entry["path"] = json!(shown(&file.path));
            entry["mode"] = json!(format!("{:04o}", file.mode));
            entry
        };
        self.trees.iter().flat_map(|tree| tree.files.iter().map(move |one| file(tree, one))).collect()
    }
}

/// A step's scripts and standard input, each with what it is called.
fn contents(step: &Step) -> Vec<(String, &Content)> {
    let mut contents = Vec::new();
    if let Action::Script(script) = &step.action {
        contents.push(("script".to_owned(), &script.content));
        contents.extend(script.per_item.iter().zip(1..).map(|(one, item)| (format!("script of item {item}"), one)));
    }
    contents.extend(step.stdin.iter().map(|stdin| ("standard input".to_owned(), stdin)));
    contents
}

/// The name comes last, where it cannot pass for another column.
fn file_line(ReviewedFile { path, mode, kind, .. }: &ReviewedFile) -> String {
    let path = if path.as_os_str().is_empty() { ".".to_owned() } else { shown(path) };
    match kind {
        ReviewedKind::File { size, digest, .. } => format!("  {mode:04o} {size:>10} {digest} {path}"),
        ReviewedKind::Link(target) => format!("  {mode:04o} {:>10} {path:?} -> {:?}", "link", shown(target)),
        ReviewedKind::Directory => format!("  {mode:04o} {:>10} {path}", "directory"),
        _ => format!("  {mode:04o} {:>10} {path}", "template"),
    }
}

fn shown(path: &Path) -> String {
    decoded(path.as_os_str().as_encoded_bytes())
}

/// The text, with each byte that is not UTF-8 spelled out.
fn decoded(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for piece in bytes.utf8_chunks() {
        text += piece.valid();
        piece.invalid().iter().for_each(|byte| _ = write!(text, "\\x{byte:02x}"));
    }
    text
}
