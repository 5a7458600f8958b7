//! Everything works with only the system calls of Linux 4.18, which RHEL 8 has.

use std::ffi::{c_int, c_ulong};
use std::fs;

use leasehand_client::JobState;
use leasehand_tests::harness::{Cluster, GATE, procfs, skip, wait_until};
use rustix::io::Errno;
use rustix::process::{PidfdFlags, getpid, pidfd_open};

/// The last call of Linux 4.18 is `rseq`. Every later one has a higher number.
const LAST_CALL: Option<u32> = match std::env::consts::ARCH.as_bytes() {
    b"x86_64" => Some(334),
    b"aarch64" => Some(293),
    _ => None,
};

/// A `struct sock_filter`: the operation, the jumps if true and if false, and the operand.
#[repr(C)]
struct Instruction(u16, u8, u8, u32);

/// A `struct sock_fprog`.
#[repr(C)]
struct Filter(u16, *const Instruction);

#[test]
fn jobs_sessions_transfers_and_kills_need_no_newer_system_call() {
    let Some(last) = LAST_CALL else { return skip("x86-64 or arm64") };
    // A filter binds the thread that sets it and all that this starts: the controller, the agent and the CLI.
    let filtered = std::thread::spawn(move || {
        refuse_calls_after(last);
        assert_eq!(pidfd_open(getpid(), PidfdFlags::empty()).err(), Some(Errno::NOSYS));
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(exercise());
    });
    filtered.join().unwrap();
}

async fn exercise() {
    let mut cluster = Cluster::start(1).await;
    let work = cluster.sandbox.work("");
    let probe = cluster.execute("h1", cluster.shell("grep Seccomp: /proc/self/status; ls /proc/$$/fd")).await;
    assert_eq!(probe.stdout(), "Seccomp:\t2\n0\n1\n2\n");
    let input = cluster.sandbox.write("input", crate::noise(300_000));
    assert_eq!(
        cluster.cli(["run", "h1", "--stdin", &input, "--", "wc", "-c"]).run().await.exits(0).stdout,
        "h1: 300000\n"
    );
    assert_eq!(cluster.cli(["ssh", "-tt", "h1", "test -t 0 && echo in"]).run().await.exits(0).stdout, "in\r\n");

    fs::create_dir_all(format!("{work}site/inner")).unwrap();
    for text in ["first", "second"] {
        cluster.sandbox.write("site/inner/page", text);
        let (copy, back) = (cluster.sandbox.path("copy"), cluster.sandbox.path(text));
        cluster.cli(["sync", "site/", &format!("h1:{copy}"), "--delete"]).run().await.exits(0);
        cluster.cli(["fetch", &format!("h1:{copy}/inner/page"), &back]).run().await.exits(0);
        assert_eq!(fs::read_to_string(format!("{back}/h1/page")).unwrap(), text);
    }

    // A restarted agent adopts the job.
    let run = cluster.submit("h1", cluster.shell(&format!("echo $$ >held; {GATE}"))).await;
    cluster.sandbox.pid_in("held").await;
    cluster.agents[0].restart();
    cluster.open_gate();
    assert_eq!(cluster.transcript(run).await.job().state, JobState::Succeeded);

    // A cancel, and the agent's search after a supervisor's death, both find a child in a session of its own.
    for (name, ending) in [("cancelled", JobState::Cancelled), ("orphaned", JobState::Lost)] {
        let text = format!("setsid sh -c 'echo $$ >{name}; exec sleep 600' & echo $PPID >{name}.parent; wait");
        let run = cluster.submit("h1", cluster.shell(&text)).await;
        let (child, supervisor) =
            (cluster.sandbox.pid_in(name).await, cluster.sandbox.pid_in(&format!("{name}.parent")).await);
        if ending == JobState::Cancelled {
            cluster.cli(["cancel", &run.to_string()]).run().await.exits(0);
        } else {
            procfs::signal(supervisor, procfs::Signal::KILL);
        }
        assert_eq!(cluster.transcript(run).await.job().state, ending);
        wait_until("the child to die", || !procfs::is_alive(child)).await;
    }
}

/// Makes each later system call fail with ENOSYS, as it would on a kernel that lacks it.
#[allow(unsafe_code)]
fn refuse_calls_after(last: u32) {
    unsafe extern "C" {
        fn prctl(option: c_int, ...) -> c_int;
    }
    const PR_SET_SECCOMP: c_int = 22;
    const SECCOMP_MODE_FILTER: c_ulong = 2;
    let (load_word, jump_if_greater, give) = (0x20, 0x25, 0x06);
    let (fail_with, allow) = (0x0005_0000, 0x7fff_0000);
    let program = [
        Instruction(load_word, 0, 0, 0),
        Instruction(jump_if_greater, 0, 1, last),
        Instruction(give, 0, 0, fail_with | Errno::NOSYS.raw_os_error() as u32),
        Instruction(give, 0, 0, allow),
    ];
    let filter = Filter(program.len() as u16, program.as_ptr());
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: `filter` and `program` have the kernel's layout, and outlive the call, which copies them.
    assert_eq!(unsafe { prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &raw const filter) }, 0);
}
