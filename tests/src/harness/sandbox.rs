//! A temporary directory that owns the processes started in it.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::hash::{BuildHasher, RandomState};
use std::net::{Ipv4Addr, TcpListener};
use std::ops::RangeInclusive;
use std::os::unix::fs::PermissionsExt;
use std::path::{self, Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{env, thread};

use tempfile::TempDir;

use super::{Launch, procfs, wait_for};

const MARK_BITS: u32 = 24;
const SHOWN_LOGS: usize = 40;
const SHOWN_LINES: usize = 40;

/// A home directory and working space. When the last clone goes, so does every process that came from it.
#[derive(Clone)]
pub struct Sandbox(Arc<Inner>);

struct Inner {
    dir: TempDir,
    marks: RangeInclusive<u64>,
    launches: AtomicU64,
}

impl Sandbox {
    /// Makes an empty one.
    pub fn create() -> Sandbox {
        let dir = tempfile::Builder::new().prefix("leasehand-test-").tempdir().unwrap();
        // Jobs that run as other users work in `work` too.
        for (name, mode) in [("", 0o755), ("work", 0o777), ("home", 0o700), ("logs", 0o700), ("tmp", 0o700)] {
            fs::create_dir_all(dir.path().join(name)).unwrap();
            fs::set_permissions(dir.path().join(name), Permissions::from_mode(mode)).unwrap();
        }
        let first = random().u64(1 << 30..1 << 38) << MARK_BITS;
        Sandbox(Arc::new(Inner { dir, marks: first..=first + (1 << MARK_BITS) - 1, launches: AtomicU64::new(0) }))
    }

    /// A path in the sandbox, as text for a command line.
    pub fn path(&self, name: &str) -> String {
        self.0.dir.path().join(name).to_str().expect("the temporary directory's name is text").to_owned()
    }

    /// A path in the directory where commands start, and where [`Cluster::shell`](super::Cluster::shell) jobs work.
    pub fn work(&self, name: &str) -> String {
        self.path(&format!("work/{name}"))
    }

    /// Writes a file in the working directory, and returns its path.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        fs::write(self.work(name), content).unwrap();
        self.work(name)
    }

    /// The text of a file in the working directory; nothing if there is none.
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.work(name)).unwrap_or_default()
    }

    /// Waits for a job to write a process id to a file, as with `echo $$ > name`.
    pub async fn pid_in(&self, name: &str) -> u32 {
        self.number_in(name).await
    }

    /// Waits until a file holds one line, which is a number.
    pub async fn number_in(&self, name: &str) -> u32 {
        wait_for(&format!("a number in {name}"), async || self.read(name).strip_suffix('\n')?.parse().ok()).await
    }

    /// `leasehand` with these arguments, and no profile.
    pub fn leasehand(&self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Launch {
        self.program(binary("leasehand")).args(args)
    }

    /// `leasehand-agent` with these arguments.
    pub fn agent(&self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Launch {
        self.program(binary("leasehand-agent")).args(args)
    }

    /// Any program. Of the test's environment it gets only `PATH`.
    pub fn program(&self, program: impl AsRef<Path>) -> Launch {
        let mark = self.0.marks.start() + self.0.launches.fetch_add(1, Ordering::Relaxed);
        Launch::new(self.clone(), program.as_ref(), mark)
            .env("PATH", env::var_os("PATH").unwrap_or_default())
            .env("HOME", self.path("home"))
            .env("TMPDIR", self.path("tmp"))
            // No test may reboot the machine that it runs on.
            .env("LEASEHAND_REBOOT_COMMAND", "echo this test gave no --reboot-command >&2; exit 1")
    }

    /// Every live process that came from this sandbox.
    pub fn processes(&self) -> Vec<u32> {
        procfs::marked(self.0.marks.clone()).into_iter().filter(|pid| procfs::is_alive(*pid)).collect()
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        procfs::kill_marked(self.marks.clone());
        if thread::panicking() {
            print_logs(&self.dir.path().join("logs"));
        }
    }
}

fn print_logs(dir: &Path) {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let mut logs: Vec<_> =
        entries.map(|entry| entry.path()).filter(|path| path.extension() == Some("err".as_ref())).collect();
    logs.sort();
    for log in logs.iter().take(SHOWN_LOGS) {
        let bytes = fs::read(log).unwrap_or_default();
        let text = String::from_utf8_lossy(&bytes);
        let lines: Vec<_> = text.lines().collect();
        eprintln!("--- {} ({} lines)", log.file_stem().unwrap_or_default().display(), lines.len());
        lines[lines.len().saturating_sub(SHOWN_LINES)..].iter().for_each(|line| eprintln!("{line:.400}"));
    }
}

/// The directory of the programs under test.
pub fn binaries() -> PathBuf {
    let beside_test = || Some(env::current_exe().ok()?.parent()?.parent()?.to_owned());
    env::var_os("LEASEHAND_TEST_BIN_DIR")
        .map(|dir| path::absolute(dir).unwrap())
        .or_else(beside_test)
        .unwrap_or_default()
}

fn binary(name: &str) -> PathBuf {
    let path = binaries().join(name);
    path.canonicalize().unwrap_or_else(|error| {
        panic!("{}: {error}; run `cargo build --workspace --bins`, or set LEASEHAND_TEST_BIN_DIR", path.display())
    })
}

/// A port below the ephemeral range on a loopback address of its own, so nothing takes it while its server is down.
pub fn unused_address() -> String {
    let mut random = random();
    loop {
        let ip = Ipv4Addr::new(127, random.u8(1..255), random.u8(..), random.u8(1..254));
        let port = random.u16(10_000..30_000);
        // Someone may listen on that port of every address. The probe uses a neighbouring one, because it stays open
        // for a moment in any child that another thread is starting.
        if TcpListener::bind((Ipv4Addr::from_bits(ip.to_bits() + 1), port)).is_ok() {
            return format!("{ip}:{port}");
        }
    }
}

/// Whether the tests run as root.
pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

fn random() -> fastrand::Rng {
    fastrand::Rng::with_seed(RandomState::new().hash_one(()))
}
