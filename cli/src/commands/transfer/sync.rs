//! `leasehand sync`: uploads a file or tree, puts it on hosts, and says which of them changed.

use std::cell::Cell;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use clap::ValueHint;
use leasehand_client::{
    Action, Client, FileSync, JobState, RunId, Source, SourceOptions, SourceProgress, Upload, Workflow,
};
use leasehand_tree::{Links, shown};

use super::{Jobs, bar, place};
use crate::commands::run::start::Start;
use crate::commands::run::submit::SubmitOptions;
use crate::console::{Console, Tone};
use crate::context::Context;
use crate::exit::{Code, Failure};
use crate::follow::View;
use crate::words;

const SHOWN_HOSTS: usize = 10;

const EXAMPLES: &str = "\
Examples:
  leasehand sync motd all:/etc/motd
  leasehand sync site role=web:/srv/www --delete --exclude .git --owner www-data:www-data
  leasehand sync site 'web-[01:10]:/srv/www' --delete --dry-run --diff
  leasehand sync app.conf.j2 'web-*:/etc/app.conf' --template --mode 0640 --batch 1,25%

A directory's contents go to DEST. A file goes to DEST, or into it if that is a directory or ends in /.";

/// Put a file or a tree on hosts, sending only what differs
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The local file or directory
    #[arg(value_hint = ValueHint::AnyPath)]
    src: PathBuf,
    /// The hosts, as for `run`, and the path on them
    #[arg(value_name = "TARGET:DEST")]
    place: String,
    /// Remove whatever is in DEST and not in the directory SRC, unless it is excluded
    #[arg(long)]
    delete: bool,
    /// The files' owner and group, as names or numbers [default: a replaced file keeps its own]
    #[arg(long, value_name = "USER[:GROUP]", value_parser = owner)]
    owner: Option<(String, String)>,
    /// The mode of regular files, in octal [default: the source's]
    #[arg(long, value_parser = mode)]
    mode: Option<u32>,
    /// Expand the files for each host, as in {{ host.name }}
    #[arg(long)]
    template: bool,
    /// Ask each host what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Print a unified diff of each text file that changes, with secrets masked
    #[arg(long)]
    diff: bool,
    /// Let files and directories that exist keep their modes
    #[arg(long)]
    keep_modes: bool,
    /// Write into files that exist instead of replacing them, as a bind mount needs; this is not atomic
    #[arg(long)]
    in_place: bool,
    /// Read every file, and trust no remembered digest
    #[arg(long)]
    checksum: bool,
    #[command(flatten)]
    jobs: Jobs,
    #[command(flatten)]
    pub submission: SubmitOptions,
    #[command(flatten)]
    pub view: View,
}

impl Args {
    /// What it submits, with its source uploaded, and warnings. It refuses what a person would be asked about.
    pub async fn work(&self, client: &Client) -> Result<(Workflow, Vec<String>), Failure> {
        let ((mut workflow, mut sync), options, mut warnings) = (self.parts()?, self.source_options(), Vec::new());
        if let Some(warning) = rsync_warning(&self.src, &sync.dest).filter(|_| self.delete) {
            return Err(Failure::invalid(warning));
        }
        let tell = |news: SourceProgress<'_>| {
            if let SourceProgress::Skipped(path) = news {
                warnings.push(skipped(path));
            }
        };
        sync.sources.push(client.source_following(&self.src, &options, sync.follow_unsafe_links, tell).await?);
        workflow.steps[0].action = Action::Sync(sync);
        Ok((workflow, warnings))
    }

    /// The workflow, and the action for its step, which has no source yet.
    fn parts(&self) -> Result<(Workflow, FileSync), Failure> {
        let (target, dest) = place(&self.place, "sync SRC TARGET:DEST")?;
        if self.delete && is_root(dest) {
            return Err(Failure::invalid("--delete would empty the root directory; name one below it"));
        }
        let mut sync = FileSync::default();
        sync.dest = dest.to_owned();
        sync.mode = self.mode;
        sync.delete = self.delete;
        (sync.owner, sync.group) = self.owner.clone().unwrap_or_default();
        sync.excludes = self.jobs.exclude.clone();
        sync.dry_run = self.dry_run;
        sync.diff = self.diff;
        sync.keep_modes = self.keep_modes;
        sync.in_place = self.in_place;
        sync.checksum = self.checksum;
        sync.follow_unsafe_links = self.jobs.follow_unsafe_links;
        let mut workflow = self.jobs.workflow("sync", target, Action::default())?;
        workflow.templates = self.template;
        Ok((workflow, sync))
    }

    fn source_options(&self) -> SourceOptions {
        let mut options = SourceOptions::default();
        options.excludes = self.jobs.exclude.clone();
        options.template = self.template;
        options.checksum = self.checksum;
        options
    }
}

pub async fn run(cx: &Context, args: Args) -> Result<Code, Failure> {
    let (mut workflow, mut sync) = args.parts()?;
    let dest = &sync.dest.clone();
    let mut start = Start::new(cx)?;
    if args.delete
        && let Some(warning) = rsync_warning(&args.src, dest)
    {
        cx.console.note(Tone::Warning, format_args!("warning: {warning}"));
        if !args.dry_run && !args.submission.plan {
            let question = format!("delete everything else in {}?", shown(dest.as_ref()));
            start.prepare(args.submission.confirm(&cx.console, &question)).await?;
        }
    }
    let client = start.prepare(cx.connect()).await?;
    let options = args.source_options();
    sync.sources.push(match args.submission.plan {
        true => start.prepare(examine(args.src.clone(), options, sync.follow_unsafe_links)).await?,
        false => start.prepare(upload(&cx.console, &client, &args.src, &options, sync.follow_unsafe_links)).await?,
    });
    workflow.steps[0].action = Action::Sync(sync);
    if args.submission.plan {
        return start.prepare(args.submission.show_plan(cx, &client, workflow)).await;
    }
    let submitted = args.submission.submit(cx, &client, &mut start, workflow).await?;
    let code =
        start.follow_or_detach(&client, &submitted, (!args.submission.detach).then_some(&args.view), None).await?;
    if !args.submission.detach && !cx.json {
        summarise(&cx.console, &client, submitted.run, args.dry_run).await;
    }
    Ok(code)
}

/// With rsync, `site` and `/srv/` name `/srv/site`. Here they name `/srv` itself, which `--delete` would clear.
fn rsync_warning(src: &Path, dest: &str) -> Option<String> {
    let name = src.file_name().filter(|name| src.as_os_str().as_bytes().ends_with(name.as_bytes()))?;
    (dest.ends_with('/') && src.is_dir()).then(|| {
        let (src, dest, name) = (shown(src), shown(dest.as_ref()), shown(name.as_ref()));
        format!(
            "unlike rsync, this puts the contents of {src} in {dest} itself, and deletes everything else \
             there; for rsync's meaning write {dest}{name}, and to confirm this one write {src}/"
        )
    })
}

fn skipped(path: &Path) -> String {
    format!("skipped {}: it is a device, socket or pipe", shown(path))
}

async fn upload(
    console: &Console,
    client: &Client,
    src: &Path,
    options: &SourceOptions,
    unsafe_links: bool,
) -> Result<Source, Failure> {
    let sent = Cell::new(None);
    let tell = |news: SourceProgress<'_>| match news {
        SourceProgress::Skipped(path) => {
            console.note(Tone::Warning, skipped(path));
        }
        SourceProgress::Uploaded { done, total, .. } => sent.set(Some((done, total))),
        _ => {}
    };
    let text = || match sent.get() {
        None => format!("reading {}", shown(src)),
        Some((_, 0)) => String::new(),
        Some((done, total)) => format!("uploading {}", bar::line(done, total)),
    };
    Ok(bar::showing(console, text, client.source_following(src, options, unsafe_links, tell)).await?)
}

/// Reads the source as an upload would, for a plan, and sends nothing.
async fn examine(src: PathBuf, options: SourceOptions, unsafe_links: bool) -> Result<Source, Failure> {
    let links = Links::on_client(unsafe_links);
    let scan = tokio::task::spawn_blocking(move || {
        leasehand_tree::sync::scan(&src, links, &options.excludes, options.template, &mut Default::default())
    });
    let scan = scan.await.map_err(Failure::internal)?.map_err(Failure::invalid)?;
    let mut source = Source::default();
    source.tree = Upload::new(leasehand_transport::fingerprint(&scan.manifest), scan.manifest.len() as u64);
    source.templates = scan.templates;
    Ok(source)
}

/// The run has ended and been reported, so a failure here changes no exit code.
async fn summarise(console: &Console, client: &Client, run: RunId, dry_run: bool) {
    let jobs = match client.run_with_jobs(&run.to_string()).await {
        Ok((_, jobs)) => jobs,
        Err(error) => return console.note(Tone::Warning, format_args!("cannot tell which hosts changed: {error}")),
    };
    let succeeded = jobs.iter().filter(|job| job.state == JobState::Succeeded);
    let (changed, unchanged): (Vec<_>, Vec<_>) = succeeded.partition(|job| job.changed());
    let names: Vec<_> = changed.iter().map(|job| words::host_of(job)).collect();
    let which = match names.len() {
        0 if unchanged.is_empty() => return,
        0 => String::new(),
        count => format!(" ({})", words::some_of(&names, SHOWN_HOSTS, count)),
    };
    let (verb, end) = if dry_run { ("would change", "; this was a dry run") } else { ("changed", "") };
    console.note(Tone::Plain, format_args!("{} {verb}{which}, {} unchanged{end}", names.len(), unchanged.len()));
}

/// Hosts refuse the root by any name. This spares a run for the plain ones.
fn is_root(dest: &str) -> bool {
    dest.starts_with('/') && !Path::new(dest).components().any(|part| matches!(part, Component::Normal(_)))
}

fn owner(text: &str) -> Result<(String, String), &'static str> {
    match text.trim().split_once(':').unwrap_or((text.trim(), "")) {
        ("", "") => Err("write USER, USER:GROUP or :GROUP"),
        (user, group) => Ok((user.to_owned(), group.to_owned())),
    }
}

fn mode(text: &str) -> Result<u32, &'static str> {
    u32::from_str_radix(text.trim(), 8).ok().filter(|mode| *mode <= 0o7777).ok_or("write it in octal, such as 0644")
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_root_is_known_by_its_plain_spellings() {
        assert_eq!(["/", "//", "/./", "/..", "/srv", "."].map(super::is_root), [true, true, true, true, false, false]);
    }
}
