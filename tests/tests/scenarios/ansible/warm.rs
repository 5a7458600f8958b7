//! A task in a warm interpreter does what it would in a Python of its own, and leaves nothing for the next.

use std::fs;

use leasehand_client::{HostState, Run, RunFilter, RunState};
use leasehand_tests::harness::procfs::{self, Signal};
use leasehand_tests::harness::{Cluster, is_root, skip, wait_until};
use serde_json::Value;

use super::{Setup, finish};
use crate::noise;
use crate::runbooks::define;

in_both_releases!(
    every_result_is_the_same_warm_and_cold,
    nothing_passes_from_task_to_task_and_what_a_task_installs_is_seen,
    a_later_task_ends_with_its_playbook_and_an_earlier_daemon_does_not,
    an_account_has_an_interpreter_of_its_own_and_no_process_while_another_works,
);

/// What differs from one run of a task to the next, whichever way it is run.
const VOLATILE: [&str; 17] = [
    "start",
    "end",
    "delta",
    "elapsed",
    "atime",
    "mtime",
    "ctime",
    "inode",
    "version",
    "ansible_job_id",
    "results_file",
    "src",
    "_original_basename",
    "exception",
    "extract_results",
    "timedout",
    "after_header",
];

/// A module that leaves a mark wherever it can, and reports those that it finds.
const PROBE: &str = r#"
import os, sys
from ansible.module_utils import basic
module = basic.AnsibleModule({})
try:
    import shiny
    version = shiny.VERSION
except ImportError:
    version = None
marks = [hasattr(basic, "mark"), "MARK" in os.environ, os.umask(0o123) == 0o123, os.getcwd() == "/usr", "mark" in sys.modules]
basic.mark = os.environ["MARK"] = "set"
sys.modules["mark"] = sys
os.chdir("/usr")
unclosed = open(os.path.join(sys.prefix, "unclosed") if sys.prefix != "/usr" else os.devnull, "w")
unclosed.write("flushed at the exit")
module.exit_json(marks=any(marks), version=version, parent=os.getppid())
"#;

async fn sessions(cluster: &Cluster) -> Vec<Run> {
    cluster.client.runs(RunFilter::default(), 10_000).await.unwrap()
}

fn is_interpreter(run: &&Run) -> bool {
    run.name.contains("sys.stdin.buffer")
}

fn steady(value: &mut Value) {
    match value {
        Value::Object(entries) => {
            entries.retain(|key, _| !VOLATILE.contains(&key.as_str()));
            entries.values_mut().for_each(steady);
        }
        Value::Array(items) => items.iter_mut().for_each(steady),
        // A traceback has the random path of its payload, and with a warm interpreter two more frames.
        Value::String(text) if text.starts_with("Traceback") => *text = text.lines().last().unwrap().to_owned(),
        _ => {}
    }
}

async fn every_result_is_the_same_warm_and_cold(setup: Setup) {
    let cluster = Cluster::start(2).await;
    cluster.sandbox.write("greeting.j2", "hello, {{ inventory_hostname }}\n");
    cluster.sandbox.write("hello.sh", "#!/bin/sh\necho hello $1\n");
    let results = async |setup: Setup| {
        let args = ["--limit", "h1", "-e", &format!("as_root={}", is_root())];
        finish(setup.playbook(&cluster, include_str!("every_module.yml")).args(args).spawn()).await;
        let mut results: Value = serde_json::from_str(&cluster.sandbox.read("results.json")).unwrap();
        steady(&mut results);
        results.as_object().unwrap().clone()
    };
    let cold = results(Setup { is_cold: true, ..setup }).await;
    let of_cold = sessions(&cluster).await;
    let warm = results(setup).await;
    assert_eq!((cold.len(), warm.len()), (45, 45));
    for (task, result) in &cold {
        assert!(*result == warm[task], "{task}\ncold: {result:#}\nwarm: {:#}", warm[task]);
    }
    let of_warm = sessions(&cluster).await.len() - of_cold.len();
    assert!(of_cold.iter().filter(is_interpreter).count() == 0 && of_warm * 3 < of_cold.len(), "{of_warm} sessions");
}

async fn nothing_passes_from_task_to_task_and_what_a_task_installs_is_seen(setup: Setup) {
    let cluster = Cluster::start(1).await;
    let (sandbox, venv) = (&cluster.sandbox, cluster.sandbox.work("venv"));
    sandbox.program("/usr/bin/python3").args(["-m", "venv", "--without-pip", &venv]).run().await.exits(0);
    fs::create_dir(sandbox.work("library")).unwrap();
    sandbox.write("library/probe.py", PROBE);
    let play = r#"
- hosts: all
  gather_facts: false
  vars:
    ansible_python_interpreter: "{{ playbook_dir }}/venv/bin/python3"
    packages: "{{ playbook_dir }}/venv/lib/python3*/site-packages"
  tasks:
    - {probe: {}, register: first}
    - {probe: {}, register: second}
    - {command: printenv WORD, environment: {WORD: "sesame\n'é $x"}, register: word}
    - {assert: {that: word.stdout == expected}, vars: {expected: "sesame\n'é $x"}}
    - meta: reset_connection
    - {probe: {}, register: reset}
    - shell: cd {{ packages }} && echo 'VERSION = 1' > shiny.py && echo 'import shiny' > shiny.pth
    - {probe: {}, register: installed}
    # The interpreter has imported the package by now, through that .pth file, and the folder does not change.
    - shell: cd {{ packages }} && echo 'VERSION = 22' > shiny.py
    - {probe: {}, register: upgraded}
    - assert:
        that:
          - not (first.marks or second.marks or upgraded.marks)
          - first.parent == second.parent != reset.parent
          - "[reset.version, installed.version, upgraded.version] == [none, 1, 22]"
"#;
    finish(setup.playbook(&cluster, play).spawn()).await;
    assert_eq!(sandbox.read("venv/unclosed"), "flushed at the exit");
    assert!(!cluster.cli(["audit", "--json"]).run().await.exits(0).stdout.contains("sesame"));
    let sessions = sessions(&cluster).await;
    assert!(sessions.iter().all(|run| is_interpreter(&run) && run.state == RunState::Succeeded), "{sessions:?}");
}

async fn an_account_has_an_interpreter_of_its_own_and_no_process_while_another_works(setup: Setup) {
    if !is_root() {
        return skip("root");
    }
    let cluster = Cluster::start(1).await;
    fs::create_dir(cluster.sandbox.work("library")).unwrap();
    cluster.sandbox.write("library/probe.py", PROBE);
    let play = r#"
- hosts: all
  gather_facts: false
  vars: {ansible_become_user: daemon}
  tasks:
    - {probe: {}, register: own}
    - {probe: {}, become: true, register: first}
    - {probe: {}, become: true, register: second}
    - command: test ! -e /proc/{{ first.parent }}
    - {probe: {}, become: true, register: third}
    - raw: test ! -e /proc/{{ third.parent }}
    - {probe: {}, register: again}
    - assert: {that: own.parent == again.parent != first.parent == second.parent}
"#;
    finish(setup.playbook(&cluster, play).spawn()).await;
}

async fn a_later_task_ends_with_its_playbook_and_an_earlier_daemon_does_not(setup: Setup) {
    let cluster = Cluster::start(1).await;
    let play = r#"
- hosts: all
  gather_facts: false
  tasks:
    - shell: setsid sleep 600 >/dev/null 2>&1 & echo $! > {{ playbook_dir }}/daemon
    - shell: echo $$ > {{ playbook_dir }}/task; exec sleep 600
"#;
    let ansible = setup.playbook(&cluster, play).spawn();
    let (daemon, task) = (cluster.sandbox.pid_in("daemon").await, cluster.sandbox.pid_in("task").await);
    ansible.signal(Signal::KILL);
    wait_until("the task to end", || !procfs::is_alive(task)).await;
    assert!(procfs::is_alive(daemon));
}

#[tokio::test]
async fn a_playbook_goes_on_after_a_restart_of_the_agent_and_sends_a_large_file() {
    let mut cluster = Cluster::start(1).await;
    let data = noise(17 << 20);
    cluster.sandbox.write("large", &data);
    let play = r#"
- hosts: all
  gather_facts: false
  tasks:
    - ping:
    - {shell: "echo $$ > waiting; until [ -e restarted ]; do sleep 0.1; done", delegate_to: localhost}
    - copy: {src: large, dest: "{{ playbook_dir }}/copied"}
"#;
    let ansible = Setup::WARM.playbook(&cluster, play).spawn();
    cluster.sandbox.pid_in("waiting").await;
    let interpreter = sessions(&cluster).await[0].id;
    cluster.agents[0].restart();
    cluster.client.wait(interpreter).await.unwrap();
    cluster.wait_for_host("h1", HostState::Online).await;
    cluster.sandbox.write("restarted", "");
    finish(ansible).await;
    assert!(fs::read(cluster.sandbox.work("copied")).unwrap() == data);
}

#[tokio::test]
async fn a_host_whose_sessions_are_recorded_gets_a_session_for_each_task() {
    let cluster = Cluster::start(1).await;
    define(&cluster, "policy", "{name: recorded, hosts: all, record_sessions: true}").await;
    let play = "[{hosts: all, gather_facts: false, tasks: [ping: {data: one}, ping: {data: two}]}]";
    finish(Setup::WARM.playbook(&cluster, play).spawn()).await;
    let last = sessions(&cluster).await[0].id.to_string();
    let recording = cluster.cli(["replay", &last]).run().await.exits(0).stdout;
    assert!(recording.contains(r#""ping": "two""#) && !recording.contains(r#""one""#), "{recording}");
}
