//! Follows the path that a user named, through only those links that are safe to follow.
//!
//! A transfer often runs as root, on a path that passes through an ordinary user's directory. That user can put a link
//! there which leads to something of root's. So a link is followed only if it belongs to root, to this process's user,
//! or to the owner of what it leads to.
//!
//! Each name is opened relative to the descriptor of the one before it, and a link's owner and text are read from the
//! link's own descriptor. So nothing can be swapped between the check and the use.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::rc::Rc;

use rustix::fs::{self, CWD, FileType, Mode, OFlags};
use rustix::io::Errno;

use crate::dir::{Dir, Metadata};
use crate::permissions::is_trusted;
use crate::{Error, Result, os, shown};

/// The links in one path, as in the kernel.
const MAX_LINKS: usize = 40;

/// Which links in a named path are followed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Links {
    /// Those that belong to root, to this process's user, or to the owner of what they lead to.
    Safe,
    Any,
}

/// Where a path leads: the last thing on it that exists, and the names below that which do not.
pub struct Resolved {
    node: Node,
    missing: Vec<OsString>,
    path: PathBuf,
    /// What the path is wanted for, as a verb for messages.
    action: &'static str,
}

/// Something of any kind, held as [`os::hold`] does it.
#[derive(Clone)]
struct Node {
    fd: Rc<OwnedFd>,
    found: Metadata,
    /// Only for messages.
    path: PathBuf,
    /// Its directory and name, and the flags that it was looked up with. The start of a path has none.
    entry: Option<(Rc<OwnedFd>, OsString, OFlags)>,
}

struct Resolver<'a> {
    links: Links,
    followed: usize,
    path: &'a Path,
    action: &'static str,
}

impl Links {
    /// For a path on a host, where the rule binds every job.
    pub fn on_host(follow_unsafe: bool) -> Links {
        if follow_unsafe { Links::Any } else { Links::Safe }
    }

    /// For a path on the client's machine, where the rule binds only root.
    pub fn on_client(follow_unsafe: bool) -> Links {
        Links::on_host(follow_unsafe || !rustix::process::geteuid().is_root())
    }
}

/// Makes a directory and its parents, unless they exist.
pub fn create_directories(path: &Path, links: Links) -> Result<()> {
    Resolved::new(path, links, "create")?.create_dir(0o777).map(drop)
}

/// Opens a directory, for a process to make its working directory.
pub fn open_directory(path: &Path, links: Links) -> Result<impl AsFd + use<>> {
    Resolved::new(path, links, "enter")?.dir()
}

impl Resolved {
    /// Changes nothing.
    pub fn new(path: &Path, links: Links, action: &'static str) -> Result<Resolved> {
        let mut resolver = Resolver { links, followed: 0, path, action };
        let start = Node::start(path.has_root()).map_err(|cause| resolver.failure(cause))?;
        let (node, missing) = resolver.walk(start, path)?;
        Ok(Resolved { node, missing, path: path.into(), action })
    }

    /// What is at the path, if anything.
    pub fn found(&self) -> Option<Metadata> {
        self.missing.is_empty().then_some(self.node.found)
    }

    pub fn dir(&self) -> Result<Rc<Dir>> {
        let fd = self.existing().and_then(|node| {
            let node = node.as_directory()?;
            let open = |flags| fs::openat(&node.fd, ".", flags | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
            match open(OFlags::RDONLY) {
                // A directory that may not be listed can still hold a file that may be written.
                Err(Errno::ACCESS) => open(os::SEARCH),
                other => other,
            }
        });
        Ok(Dir::new(fd.map_err(|cause| self.failure(cause))?, self.path.clone()))
    }

    /// Like [`dir`](Self::dir), but first makes whatever is missing. The last directory gets `mode`, less the umask.
    pub fn create_dir(mut self, mode: u32) -> Result<Rc<Dir>> {
        let missing = std::mem::take(&mut self.missing);
        for (name, count) in missing.iter().zip(1..) {
            let mode = os::mode(if count == missing.len() { mode } else { 0o755 });
            // Someone else may have made it meanwhile. If they made a link, the next look-up fails.
            let created = match self.node.as_directory().and_then(|dir| fs::mkdirat(&dir.fd, name, mode)) {
                Ok(()) | Err(Errno::EXIST) => self.node.look_up(name, OFlags::NOFOLLOW),
                Err(cause) => Err(cause),
            };
            self.node = created.map_err(|cause| Error::file("create", &self.path, cause))?;
        }
        self.dir()
    }

    /// Opens, for reading, what was [`found`](Self::found) to be a regular file.
    pub fn file(&self) -> Result<File> {
        let fd = self.existing().and_then(|node| {
            let (dir, name, flags) = node.entry.as_ref().ok_or(Errno::ISDIR)?;
            let flags = *flags | OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
            fs::openat(dir, name, flags, Mode::empty())
        });
        let file = File::from(fd.map_err(|cause| self.failure(cause))?);
        if Metadata::of(&file, &self.path)?.is_same(self.node.found) {
            Ok(file)
        } else {
            Err(Error::swapped(&self.path))
        }
    }

    fn existing(&self) -> Result<&Node, Errno> {
        if self.missing.is_empty() { Ok(&self.node) } else { Err(Errno::NOENT) }
    }

    fn failure(&self, cause: Errno) -> Error {
        Error::file(self.action, &self.path, cause)
    }
}

impl Resolver<'_> {
    /// Goes as far as `path` exists, and also returns the names that are left.
    fn walk(&mut self, mut node: Node, path: &Path) -> Result<(Node, Vec<OsString>)> {
        let mut missing = Vec::new();
        for part in path.components() {
            match part {
                Component::CurDir => {}
                Component::RootDir => node = Node::start(true).map_err(|cause| self.failure(cause))?,
                Component::ParentDir if !missing.is_empty() => _ = missing.pop(),
                _ if !missing.is_empty() => missing.push(part.as_os_str().to_owned()),
                _ => match node.look_up(part.as_os_str(), OFlags::NOFOLLOW) {
                    Ok(next) if next.found.kind == FileType::Symlink => {
                        node = self.follow(node, part.as_os_str(), &next)?;
                    }
                    Ok(next) => node = next,
                    Err(Errno::NOENT) => missing.push(part.as_os_str().to_owned()),
                    Err(cause) => return Err(self.failure(cause)),
                },
            }
        }
        Ok((node, missing))
    }

    fn follow(&mut self, dir: Node, name: &OsStr, link: &Node) -> Result<Node> {
        self.followed += 1;
        if self.followed > MAX_LINKS {
            return Err(self.failure(Errno::LOOP));
        } else if self.links == Links::Any {
            return dir.look_up(name, OFlags::empty()).map_err(|cause| self.failure(cause));
        }
        let text = os::read_link(&link.fd, name).map_err(|cause| self.failure(cause))?;
        let text = Path::new(OsStr::from_bytes(text.as_bytes()));
        // A link such as /proc/PID/root does not lead where its text says, so only the kernel can follow it. Nobody can
        // put a link of their own there.
        let target = if os::is_magic_link(&link.fd) {
            Some(dir.look_up(name, OFlags::empty()).map_err(|cause| self.failure(cause))?)
        } else {
            let (target, missing) = self.walk(dir, text)?;
            missing.is_empty().then_some(target)
        };
        let owner = link.found.uid;
        if !is_trusted(owner) && target.as_ref().is_none_or(|target| target.found.uid != owner) {
            let why = format!(
                "user {owner} owns this link, and not {}, to which it leads; name the real path, or give \
                 --follow-unsafe-links if you trust that user",
                shown(text)
            );
            return Err(Error::file("follow", &link.path, io::Error::new(io::ErrorKind::PermissionDenied, why)));
        }
        target.ok_or_else(|| self.failure(Errno::NOENT))
    }

    fn failure(&self, cause: Errno) -> Error {
        Error::file(self.action, self.path, cause)
    }
}

impl Node {
    /// The root, or the working directory.
    fn start(is_absolute: bool) -> Result<Node, Errno> {
        let (name, path) = if is_absolute { ("/", "/") } else { (".", "") };
        let fd = fs::openat(CWD, name, os::SEARCH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Node { found: fs::fstat(&fd)?.into(), fd: Rc::new(fd), path: path.into(), entry: None })
    }

    /// On some systems, the descriptor of anything else is that of the directory above.
    fn as_directory(&self) -> Result<&Node, Errno> {
        if self.found.kind.is_dir() { Ok(self) } else { Err(Errno::NOTDIR) }
    }

    fn look_up(&self, name: &OsStr, flags: OFlags) -> Result<Node, Errno> {
        let (fd, found) = os::hold(&self.as_directory()?.fd, name, flags)?;
        let entry = Some((self.fd.clone(), name.into(), flags));
        Ok(Node { found: found.into(), fd: Rc::new(fd), path: self.path.join(name), entry })
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_path_leads_where_the_kernel_says() {
        let top = tempfile::tempdir().unwrap();
        let top = top.path();
        std::fs::create_dir_all(top.join("a/b")).unwrap();
        std::fs::write(top.join("a/file"), "").unwrap();
        for (name, target) in [("down", "a/b".into()), ("a/b/up", "../..".into()), ("whole", top.join("down/"))] {
            symlink::<PathBuf, _>(target, top.join(name)).unwrap();
        }
        symlink("loop", top.join("loop")).unwrap();
        symlink("nowhere", top.join("dangling")).unwrap();
        let paths =
            ["", "down", "down/..", "down/../file", "whole/up/down/./up/a", "loop", "dangling", "a/file/x", "no/x"];
        for (path, links) in paths.iter().flat_map(|path| [(top.join(path), Links::Safe), (top.join(path), Links::Any)])
        {
            let ours = Resolved::new(&path, links, "open").ok().and_then(|resolved| resolved.found());
            match (ours, fs::stat(&path)) {
                (Some(ours), Ok(theirs)) => assert!(ours.is_same(theirs.into()), "{path:?}"),
                (ours, theirs) => assert_eq!(ours.is_some(), theirs.is_ok(), "{path:?}"),
            }
        }
    }

    #[test]
    fn a_deleted_file_is_read_through_proc() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "still here").unwrap();
        let (file, mut text) = (file.into_file(), String::new());
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        Resolved::new(path.as_ref(), Links::Safe, "read").unwrap().file().unwrap().read_to_string(&mut text).unwrap();
        assert_eq!(text, "still here");
    }

    #[test]
    fn a_link_that_takes_the_place_of_a_missing_directory_is_not_followed() {
        let top = tempfile::tempdir().unwrap();
        let top = top.path();
        std::fs::create_dir(top.join("outside")).unwrap();
        for path in ["late", "later/below"] {
            let resolved = Resolved::new(&top.join(path), Links::Safe, "open").unwrap();
            symlink("outside", top.join(path.split('/').next().unwrap())).unwrap();
            assert!(resolved.create_dir(0o755).is_err(), "{path}");
        }
        assert_eq!(std::fs::read_dir(top.join("outside")).unwrap().count(), 0);
    }
}
