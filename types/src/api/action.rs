//! What a step does, and the bytes that it needs.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;

use crate::{Approvers, Playbook, Refusal};

exhaustive! {
    /// What a step does.
    #[derive(Clone, Debug, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub enum Action {
        /// A program and its arguments, with no shell.
        Exec(Vec<String>),
        /// Text for `/bin/sh -c`. It is never a template.
        Shell(String),
        /// A script that is sent to the host.
        Script(Script),
        /// Puts files on the host.
        Sync(FileSync),
        /// Writes files of the host to the job's standard output, for the SDK to unpack.
        Fetch(Fetch),
        /// Runs this command, or the agent's own if it is empty, and succeeds when the host is back with a new boot id.
        Reboot(Vec<String>),
        /// Only the SDK's `ssh` makes such a step.
        #[doc(hidden)]
        Ssh(Login),
        /// Puts files of the host in the blob store, as an artifact that later steps can sync to other hosts.
        Save(Save),
        /// Holds the batch up for a time, or until an event. It needs no host and no slot.
        Wait(WaitFor),
        /// Holds the batch up until it is approved. It needs no host and no slot.
        Approve(Approvers),
        /// Runs an Ansible playbook against the batch.
        Playbook(Box<Playbook>),
    }
}

exhaustive! {
    /// A script and its arguments. Without a `#!` line it is run by `/bin/sh`.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct Script {
        /// The script. It is never a template.
        pub content: Content,
        /// Its arguments.
        pub args: Vec<String>,
        /// A script for each of the step's loop items, instead of `content`.
        pub per_item: Vec<Content>,
    }
}

exhaustive! {
    /// Files to put on a host.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct FileSync {
        /// One source for all of the step's loop items, or one for each.
        pub sources: Vec<Source>,
        /// The name of an artifact that an earlier step has saved, in place of `sources`.
        pub artifact: String,
        /// The path on the host.
        pub dest: String,
        /// The owner to give the files, or empty.
        pub owner: String,
        /// The group to give the files, or empty.
        pub group: String,
        /// The mode to give regular files, instead of their own.
        pub mode: Option<u32>,
        /// Remove what the source lacks, unless it is excluded.
        pub delete: bool,
        /// Patterns of paths that are neither sent nor removed.
        pub excludes: Vec<String>,
        /// Say what would change, and change nothing. The job's `changed` then tells whether anything would.
        pub dry_run: bool,
        /// Print a unified diff of each text file that changes, with secrets masked.
        pub diff: bool,
        /// Entries that exist keep their modes.
        pub keep_modes: bool,
        /// Write into files that exist, instead of replacing them. That is not atomic.
        pub in_place: bool,
        /// On the way to `dest`, follow even a link of one user's that leads to something of another's.
        pub follow_unsafe_links: bool,
        /// Read every file, and trust no digest that its host remembers. The source has a `checksum` of its own.
        pub checksum: bool,
        /// What the host is to mask in diffs. Only a controller sets it, as the start order leaves.
        #[doc(hidden)]
        pub secret_digests: Bytes,
    }
}

exhaustive! {
    /// A local file or tree, frozen.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct Source {
        /// The uploaded list of its entries.
        pub tree: Upload,
        /// Text that is expanded for each host, by the path of the file whose content it becomes.
        pub templates: BTreeMap<String, String>,
    }
}

exhaustive! {
    /// Files to take from a host.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct Fetch {
        /// The file or tree on the host.
        pub src: String,
        /// Patterns of paths to leave out.
        pub excludes: Vec<String>,
        /// On the way to `src`, follow even a link of one user's that leads to something of another's.
        pub follow_unsafe_links: bool,
        /// Keep holes, instead of sending them as zeros. An SDK of the first release cannot unpack such output.
        pub sparse: bool,
    }
}

exhaustive! {
    /// Files to keep from a host, for as long as the run is kept.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct Save {
        /// The artifact's name, which is unique in the workflow.
        pub name: String,
        /// The file or tree on the host.
        pub src: String,
        /// Patterns of paths to leave out.
        pub excludes: Vec<String>,
        /// On the way to `src`, follow even a link of one user's that leads to something of another's.
        pub follow_unsafe_links: bool,
    }
}

exhaustive! {
    /// What a `wait` step waits for.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct WaitFor {
        /// How long it waits. With an `event` that is its time-out.
        pub duration: Duration,
        /// The tags of the events that end it, or empty. It sees those since its stage began.
        pub event: String,
        /// A condition on `event`, or empty.
        pub when: String,
        /// The sources that it accepts, as in [`Rule::from`](crate::Rule::from).
        pub from: Vec<String>,
    }
}

/// A command or shell whose streams go to a client that is waiting.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Login {
    /// Text for the user's own shell, or empty for a login shell.
    pub command: String,
    /// Its terminal's first size, if it has one.
    pub terminal: Option<TerminalSize>,
    /// The address of the controller at which the client waits.
    pub controller: String,
    /// Which of that controller's clients it is.
    pub ticket: u64,
    /// With this it runs no shell, and forwards its client's connections instead.
    pub tunnel: Option<Tunnel>,
    /// The policy that has its output recorded, if one does. Only the leader sets this.
    pub recorded_by: Option<String>,
}

/// Where a session may connect to from its host. Its standard streams carry HTTP/2, with a CONNECT for each connection,
/// whose authority is the position of the destination.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tunnel {
    /// Each is `HOST:PORT`, or the absolute path of a Unix socket.
    pub destinations: Vec<String>,
}

impl Tunnel {
    /// Refuses what cannot be a destination.
    #[doc(hidden)]
    pub fn check(&self) -> Result<(), crate::Refusal> {
        use crate::admission::{clipped, ensure};
        use crate::limits::MAX_TUNNEL_DESTINATIONS;
        ensure(self.destinations.len() <= MAX_TUNNEL_DESTINATIONS, || {
            format!("a tunnel may have {MAX_TUNNEL_DESTINATIONS} destinations")
        })?;
        self.destinations.iter().try_for_each(|text| {
            let (host, port) = text.rsplit_once(':').unwrap_or_default();
            let is_address = !host.is_empty()
                && host.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:[]%".contains(c))
                && port.parse().is_ok_and(|port: u16| port > 0);
            ensure(
                text.len() <= 260 && (is_address || text.starts_with('/') && !text.contains(char::is_control)),
                || format!("{:?} is neither HOST:PORT nor the absolute path of a socket", clipped(text, 80)),
            )
        })
    }
}

/// The size of a terminal, in characters. Zero stands for unknown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TerminalSize {
    /// Its width.
    pub columns: u32,
    /// Its height.
    pub rows: u32,
}

exhaustive! {
    /// Bytes that a job needs.
    #[derive(Clone, Debug, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub enum Content {
        /// The bytes themselves, up to 16 KiB.
        Inline(Bytes),
        /// Bytes that were uploaded.
        Uploaded(Upload),
    }
}

exhaustive! {
    /// Names uploaded bytes by their content.
    #[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct Upload {
        /// The SHA-256 of the bytes, in lower-case hex.
        pub sha256: String,
        /// How many bytes.
        pub size: u64,
    }
}

/// The bytes that a step sends to its hosts.
///
/// An upload that is missing here is not checked at submission, is refused to the agent that asks for it, and is
/// deleted as unused while a run or a schedule still needs it.
#[derive(Default)]
pub(crate) struct Payload<'a> {
    pub contents: Vec<&'a Content>,
    /// Uploaded manifests, each of which names further uploads.
    pub trees: Vec<&'a Upload>,
}

impl Default for Action {
    fn default() -> Action {
        Action::Exec(Vec::new())
    }
}

impl Default for Content {
    fn default() -> Content {
        Content::Inline(Bytes::new())
    }
}

impl Action {
    /// The command's words, or the paths of a transfer.
    #[doc(hidden)]
    pub fn words(&self) -> &[String] {
        match self {
            Action::Exec(words) | Action::Reboot(words) | Action::Script(Script { args: words, .. }) => words,
            Action::Ssh(Login { tunnel: Some(tunnel), .. }) => &tunnel.destinations,
            Action::Shell(word)
            | Action::Ssh(Login { command: word, .. })
            | Action::Sync(FileSync { dest: word, .. })
            | Action::Save(Save { src: word, .. })
            | Action::Wait(WaitFor { event: word, .. })
            | Action::Fetch(Fetch { src: word, .. }) => std::slice::from_ref(word),
            Action::Approve(approvers) => &approvers.by,
            Action::Playbook(playbook) => std::slice::from_ref(&playbook.file),
        }
    }

    /// The name of the artifact that it sends to its host.
    #[doc(hidden)]
    pub fn artifact(&self) -> Option<&str> {
        let name = match self {
            Action::Sync(sync) => &sync.artifact,
            Action::Playbook(playbook) => &playbook.artifact,
            _ => return None,
        };
        (!name.is_empty()).then_some(name)
    }

    /// The start of the command, for listings.
    #[doc(hidden)]
    pub fn summary(&self) -> String {
        let verb = match self {
            Action::Exec(_) | Action::Shell(_) => None,
            Action::Wait(wait) if wait.event.is_empty() => {
                return format!("wait {}", crate::syntax::format_duration(wait.duration));
            }
            Action::Wait(_) => Some("wait for"),
            Action::Approve(_) => Some("approval by"),
            Action::Save(_) => Some("save"),
            Action::Playbook(playbook) if playbook.check => Some("playbook --check"),
            Action::Playbook(_) => Some("playbook"),
            Action::Script(_) => Some("script"),
            Action::Sync(sync) if sync.dry_run => Some("sync --dry-run"),
            Action::Sync(_) => Some("sync"),
            Action::Fetch(_) => Some("fetch"),
            Action::Reboot(_) => Some("reboot"),
            Action::Ssh(Login { tunnel: Some(tunnel), .. }) if tunnel.destinations.is_empty() => Some("ssh -N"),
            Action::Ssh(Login { tunnel: Some(_), .. }) => Some("ssh tunnel to"),
            Action::Ssh(_) => Some("ssh"),
        };
        let words = verb.into_iter().chain(self.words().iter().map(String::as_str));
        let words: Vec<_> = words.take(40).map(|word| crate::admission::clipped(word, 200)).collect();
        crate::admission::clipped(words.join(" ").trim_end(), 200)
    }

    /// The bytes that it sends to a host. Every field is named, so that a new one cannot be passed over.
    pub(crate) fn payload(&self) -> Payload<'_> {
        match self {
            Action::Script(Script { content, per_item, args: _ }) => {
                Payload { contents: per_item.iter().chain([content]).collect(), trees: Vec::new() }
            }
            Action::Sync(FileSync {
                sources,
                artifact: _,
                dest: _,
                owner: _,
                group: _,
                mode: _,
                delete: _,
                excludes: _,
                dry_run: _,
                diff: _,
                keep_modes: _,
                in_place: _,
                follow_unsafe_links: _,
                checksum: _,
                secret_digests: _,
            }) => {
                let trees = sources.iter().map(|Source { tree, templates: _ }| tree).collect();
                Payload { contents: Vec::new(), trees }
            }
            Action::Playbook(playbook) => {
                let Playbook { project, artifact: _, file: _, inventory: _, vars: _, tags: _, check: _, diff: _ } =
                    &**playbook;
                Payload { contents: Vec::new(), trees: project.iter().collect() }
            }
            Action::Exec(_)
            | Action::Shell(_)
            | Action::Reboot(_)
            | Action::Fetch(Fetch { src: _, excludes: _, follow_unsafe_links: _, sparse: _ })
            | Action::Save(Save { name: _, src: _, excludes: _, follow_unsafe_links: _ })
            | Action::Approve(_)
            | Action::Wait(WaitFor { duration: _, event: _, when: _, from: _ })
            | Action::Ssh(Login { command: _, terminal: _, controller: _, ticket: _, tunnel: _, recorded_by: _ }) => {
                Payload::default()
            }
        }
    }
}

impl<'a> Payload<'a> {
    /// Those of its contents that were uploaded, and its trees.
    pub fn uploads(self) -> impl Iterator<Item = &'a Upload> {
        let uploaded = self.contents.into_iter().filter_map(|content| match content {
            Content::Inline(_) => None,
            Content::Uploaded(upload) => Some(upload),
        });
        uploaded.chain(self.trees)
    }
}

impl Upload {
    #[doc(hidden)]
    pub fn new(sha256: String, size: u64) -> Upload {
        Upload { sha256, size }
    }

    /// Checked before the digest becomes part of a blob's name.
    #[doc(hidden)]
    pub fn check(&self) -> Result<(), Refusal> {
        let hex = self.sha256.len() == 64 && self.sha256.bytes().all(|c| matches!(c, b'0'..=b'9' | b'a'..=b'f'));
        hex.then_some(()).ok_or_else(|| Refusal::invalid("an upload's sha256 must be 64 lower-case hex digits"))
    }
}
