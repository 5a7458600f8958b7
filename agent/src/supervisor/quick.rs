//! Starts a plain command of the agent's own user without a fork, whose copy of memory costs as much as a tiny job.
//!
//! The child runs in the supervisor's memory until it execs, and the supervisor does not wait for it, so a hanging
//! disk still delays no kill. It therefore allocates nothing, takes no lock and never reads `errno`. If any step
//! fails it merely gives up. Nothing has run then, and a forked [`Child`](super::child::Child) tries again and says why.

#![allow(unsafe_code)]

use std::ffi::{CString, OsString, c_char, c_int, c_void};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use leasehand_model::link::Start;
use prost::Message;
use rustix::fs::{Access, Mode, OFlags};
use rustix::io::Errno;
use rustix::process::Pid;

use super::account::Account;
use super::{environment, sys};
use crate::journal::Entry;
use crate::messages::{Family, Record};
use crate::tree::Process;

/// The child calls nothing that is deep, or has a large frame.
const STACK_BYTES: usize = 96 << 10;

type Stack = Box<[MaybeUninit<u128>]>;

pub struct QuickChild {
    pub pid: Pid,
    /// The child may be using both, so only [`QuickChild::gave_up`] frees them.
    lent: ManuallyDrop<(Arc<Recipe>, Stack)>,
}

/// All that the child needs, made beforehand.
struct Recipe {
    supervisor: Process,
    agent: Option<RawFd>,
    record: CString,
    stdio: [RawFd; 3],
    /// Where a relative directory counts from, if it can be entered.
    home: Option<CString>,
    directory: Option<CString>,
    /// The program is the first of these that exists.
    candidates: Vec<CString>,
    argv: Words,
    environment: Words,
    gave_up: AtomicBool,
}

/// Strings in the form that an exec takes.
struct Words {
    pointers: Vec<*const c_char>,
    _strings: Vec<CString>,
}

// SAFETY: the pointers lead to strings that it owns, and nothing changes either.
unsafe impl Sync for Words {}
// SAFETY: as above.
unsafe impl Send for Words {}

impl QuickChild {
    /// `None` if the job needs a fork.
    pub fn start(
        start: &Start,
        account: &Account,
        entry: &Entry,
        supervisor: Process,
        agent: Option<RawFd>,
        stdio: &[OwnedFd; 3],
        output: &Path,
    ) -> Option<QuickChild> {
        // Another user must never share memory with this process.
        let program = start.argv.first().filter(|_| start.task.is_none() && account.is_agents)?;
        let variables = environment::of(start, account, output);
        let candidates = match program.contains('/') {
            true => vec![c_string(program)?],
            false => std::env::split_paths(environment::path(&variables))
                .map(|dir| c_string(dir.join(program)))
                .collect::<Option<_>>()?,
        };
        let recipe = Arc::new(Recipe {
            supervisor,
            agent,
            record: c_string(entry.record_path())?,
            stdio: stdio.each_ref().map(AsRawFd::as_raw_fd),
            home: if start.cwd.starts_with('/') { None } else { Some(c_string(&account.home)?) },
            directory: if start.cwd.is_empty() { None } else { Some(c_string(&start.cwd)?) },
            candidates,
            argv: Words::new(start.argv.iter().map(OsString::from))?,
            environment: Words::new(variables.into_iter().map(|(name, value)| [name, value].join("=".as_ref())))?,
            gave_up: AtomicBool::new(false),
        });
        let mut stack = Box::<[u128]>::new_uninit_slice(STACK_BYTES / size_of::<u128>());
        let (top, argument) = (stack.as_mut_ptr_range().end.cast(), Arc::as_ptr(&recipe).cast_mut().cast());
        // SAFETY: the stack is aligned, and it and the recipe outlive the child's use of them. The child writes to no
        // other memory but `errno`, on which nothing that the supervisor does meanwhile depends.
        let pid = unsafe { libc::clone(run, top, libc::CLONE_VM | libc::SIGCHLD, argument) };
        Some(QuickChild { pid: Pid::from_raw(pid.max(0))?, lent: ManuallyDrop::new((recipe, stack)) })
    }

    /// Whether the child never became the job. Call it only once the child has been reaped.
    pub fn gave_up(self) -> bool {
        ManuallyDrop::into_inner(self.lent).0.gave_up.load(Ordering::SeqCst)
    }
}

extern "C" fn run(recipe: *mut c_void) -> c_int {
    // SAFETY: this is the pointer that `start` passed.
    let recipe = unsafe { &*recipe.cast::<Recipe>() };
    recipe.follow();
    recipe.gave_up.store(true, Ordering::SeqCst);
    127
}

impl Recipe {
    /// The steps of a forked child, in their order. It returns only if one fails.
    fn follow(&self) -> Option<()> {
        sys::close_in_child(self.agent);
        rustix::process::setpgid(None, None).ok()?;
        self.sign()?;
        sys::reset_signals().ok()?;
        // SAFETY: this process has its own copy of the descriptors, as they were when it began.
        let [stdin, stdout, stderr] = self.stdio.map(|end| unsafe { BorrowedFd::borrow_raw(end) });
        rustix::stdio::dup2_stdin(stdin).ok()?;
        rustix::stdio::dup2_stdout(stdout).ok()?;
        rustix::stdio::dup2_stderr(stderr).ok()?;
        let _ = self.home.as_deref().map(rustix::process::chdir);
        self.directory.as_deref().map_or(Ok(()), rustix::process::chdir).ok()?;
        let exists = |file: &&CString| rustix::fs::access(file.as_c_str(), Access::EXISTS) != Err(Errno::NOENT);
        let program = self.candidates.iter().find(exists)?;
        // SAFETY: all three end as the call expects.
        unsafe { libc::execve(program.as_ptr(), self.argv.pointers.as_ptr(), self.environment.pointers.as_ptr()) };
        None
    }

    fn sign(&self) -> Option<()> {
        let family = Some(Family { supervisor: self.supervisor, main: Process::own()? });
        let mut buffer = [0; 64];
        let mut unused = &mut buffer[..];
        Record { family, ..Record::default() }.encode_length_delimited(&mut unused).ok()?;
        let unused = unused.len();
        let part = &buffer[..buffer.len() - unused];
        let flags = OFlags::WRONLY | OFlags::APPEND | OFlags::CLOEXEC;
        let record = rustix::fs::open(self.record.as_c_str(), flags, Mode::empty()).ok()?;
        (rustix::io::write(&record, part) == Ok(part.len())).then_some(())
    }
}

impl Words {
    fn new(words: impl Iterator<Item = OsString>) -> Option<Words> {
        let strings: Vec<_> = words.map(c_string).collect::<Option<_>>()?;
        let pointers = strings.iter().map(|word| word.as_ptr()).chain([std::ptr::null()]).collect();
        Some(Words { pointers, _strings: strings })
    }
}

fn c_string(text: impl Into<OsString>) -> Option<CString> {
    CString::new(text.into().into_vec()).ok()
}
