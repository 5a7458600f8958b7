//! Blobs in a directory. object_store lists them, but would make them readable by every local user.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt};
use object_store::PutMode;
use object_store::local::LocalFileSystem;
use object_store::path::Path as Name;
use rustix::fs::Advice;
use tokio::fs::ReadDir;

/// A delete prunes empty directories, and can take one that a write has just made.
const PRUNING_RACES: usize = 16;
/// For a larger write the kernel takes huge pages, which a virtual machine often has to get from its host first.
const WRITE_BYTES: usize = 256 << 10;

#[derive(Clone, Debug)]
pub(super) struct Directory {
    root: Arc<Path>,
}

/// What becomes of a blob's pages once it has been read.
#[derive(PartialEq)]
pub(super) enum Cache {
    Keep,
    Drop,
}

impl Directory {
    pub fn open(root: &Path) -> io::Result<(Self, LocalFileSystem)> {
        leasehand_transport::files::create_dir(root).map_err(io::Error::other)?;
        let root = root.canonicalize()?;
        let objects = LocalFileSystem::new_with_prefix(&root)?.with_automatic_cleanup(true);
        Ok((Self { root: root.into() }, objects))
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub async fn write(&self, name: &Name, bytes: Bytes, mode: PutMode) -> object_store::Result<()> {
        self.blocking(name, move |root, path| {
            for _ in 0..PRUNING_RACES {
                match write(root, path, &bytes, &mode) {
                    Err(e) if e.kind() == ErrorKind::NotFound => {}
                    done => return done,
                }
            }
            write(root, path, &bytes, &mode)
        })
        .await
    }

    /// A blob, and when it was written.
    pub async fn read(&self, name: &Name, cache: Cache) -> object_store::Result<Option<(Bytes, SystemTime)>> {
        self.blocking(name, move |_, path| {
            let mut file = match File::open(path) {
                Err(e) if matches!(e.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => return Ok(None),
                other => other?,
            };
            let (found, mut bytes) = (file.metadata()?, Vec::new());
            if found.is_dir() {
                return Ok(None);
            }
            file.read_to_end(&mut bytes)?;
            if cache == Cache::Drop {
                let _ = rustix::fs::fadvise(&file, 0, None, Advice::DontNeed);
            }
            Ok(Some((bytes.into(), found.modified()?)))
        })
        .await
    }

    /// A directory's subdirectories. They come as they are found, so that a long listing is not taken for a hang.
    pub fn folders(&self, prefix: &Name) -> impl Stream<Item = object_store::Result<String>> + use<> {
        let open = tokio::fs::read_dir(self.root.join(prefix.as_ref()));
        let rest = |entries| futures::stream::try_unfold(entries, next_folder);
        let opened = futures::stream::once(open).filter(|opened| {
            let absent = |e: &io::Error| matches!(e.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory);
            std::future::ready(!opened.as_ref().is_err_and(absent))
        });
        let names = opened.map_ok(rest).try_flatten();
        names.map_err(|error| object_store::Error::Generic { store: "directory", source: error.into() })
    }

    /// This also removes the drafts that a crash left, which no listing shows.
    pub async fn remove_tree(&self, prefix: &Name) -> object_store::Result<()> {
        self.blocking(prefix, |root, path| {
            match fs::remove_dir_all(path) {
                Err(e) if matches!(e.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {}
                other => other?,
            }
            let _ = parents(root, path).try_for_each(fs::remove_dir);
            Ok(())
        })
        .await
    }

    async fn blocking<T: Send + 'static>(
        &self,
        name: &Name,
        work: impl FnOnce(&Path, &Path) -> io::Result<T> + Send + 'static,
    ) -> object_store::Result<T> {
        let (root, path) = (self.root.clone(), self.root.join(name.as_ref()));
        tokio::task::spawn_blocking(move || work(&root, &path)).await?.map_err(|error| match error.kind() {
            ErrorKind::AlreadyExists => {
                object_store::Error::AlreadyExists { path: name.to_string(), source: error.into() }
            }
            _ => object_store::Error::Generic { store: "directory", source: error.into() },
        })
    }
}

async fn next_folder(mut entries: ReadDir) -> io::Result<Option<(String, ReadDir)>> {
    while let Some(entry) = entries.next_entry().await? {
        // Either look fails for an entry that was pruned just now, which is then no folder.
        let is_folder = match entry.file_type().await {
            Ok(kind) if kind.is_symlink() => {
                tokio::fs::metadata(entry.path()).await.is_ok_and(|target| target.is_dir())
            }
            kind => kind.is_ok_and(|kind| kind.is_dir()),
        };
        if is_folder && let Ok(name) = entry.file_name().into_string() {
            return Ok(Some((name, entries)));
        }
    }
    Ok(None)
}

fn write(root: &Path, path: &Path, bytes: &[u8], mode: &PutMode) -> io::Result<()> {
    // If the root has gone, its volume is probably unmounted, and creating it again would put blobs on the disk beneath
    // the mount point. So only the directories below it are created.
    let parents: Vec<_> = parents(root, path).collect();
    for parent in parents.iter().rev() {
        match DirBuilder::new().mode(0o700).create(parent) {
            Err(e) if e.kind() == ErrorKind::AlreadyExists => {}
            other => other?,
        }
    }
    // object_store leaves names that end in `#` and digits out of its listings.
    let mut draft = path.as_os_str().to_owned();
    draft.push(format!("#{}", RandomState::new().hash_one(path)));
    let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&draft)?;
    let home = parents.first().copied().unwrap_or(root);
    let mut publish = || {
        bytes.chunks(WRITE_BYTES).try_for_each(|piece| file.write_all(piece))?;
        file.sync_all()?;
        // Another writer may have made a level and not synced it yet, but none publishes a blob before it has.
        if !holds_a_blob(home) {
            parents.iter().copied().chain([root]).skip(1).try_for_each(sync)?;
        }
        match mode {
            PutMode::Create => fs::hard_link(&draft, path),
            _ => fs::rename(&draft, path),
        }
    };
    let published = publish();
    let _ = fs::remove_file(&draft);
    published.and_then(|()| sync(home))
}

fn holds_a_blob(dir: &Path) -> bool {
    let is_blob = |entry: fs::DirEntry| {
        entry.file_type().is_ok_and(|kind| kind.is_file()) && !entry.file_name().as_encoded_bytes().contains(&b'#')
    };
    fs::read_dir(dir).is_ok_and(|entries| entries.take(16).flatten().any(is_blob))
}

fn sync(dir: &Path) -> io::Result<()> {
    File::open(dir)?.sync_all()
}

/// The directories between the root and a path, deepest first.
fn parents<'a>(root: &Path, path: &'a Path) -> impl Iterator<Item = &'a Path> {
    path.ancestors().skip(1).take_while(move |parent| *parent != root)
}
