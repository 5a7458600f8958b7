//! A connected client of the Python package, which times its own calls.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Stdio};
use std::time::Duration;

use leasehand_tests::harness::{Cluster, Launch, binaries};

use crate::measure::time;

const CLIENT: &str = r#"
import leasehand, sys, time
client = leasehand.Client()
for _ in sys.stdin:
    began = time.perf_counter()
    assert client.run("h1", ["/bin/true"]).jobs[0].exit_code == 0
    print(time.perf_counter() - began, flush=True)
"#;
const IMPORT: &str = "import time; began = time.perf_counter(); import leasehand; print(time.perf_counter() - began)";

pub struct Python {
    interpreter: Launch,
    client: RefCell<(Child, Lines<BufReader<ChildStdout>>)>,
}

impl Python {
    /// Lays the package out with the binary under test, as `pip install --target` would.
    pub fn start(cluster: &Cluster) -> Python {
        let (target, source) =
            (cluster.sandbox.path("python"), concat!(env!("CARGO_MANIFEST_DIR"), "/../python/leasehand"));
        std::fs::create_dir(&target).unwrap();
        time(cluster.sandbox.program("cp").args(["-r", source, &target]).command());
        std::os::unix::fs::symlink(binaries(), format!("{target}/bin")).unwrap();
        let interpreter =
            cluster.sandbox.program("python3").env("PYTHONPATH", target).env("LEASEHAND_PROFILE", cluster.profile());
        let mut command = interpreter.clone().args(["-c", CLIENT]).command();
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        Python { interpreter, client: RefCell::new((child, lines)) }
    }

    pub fn command(&self) -> Duration {
        let (child, lines) = &mut *self.client.borrow_mut();
        writeln!(child.stdin.as_ref().unwrap()).unwrap();
        seconds(&lines.next().unwrap().unwrap())
    }

    /// The median of 21 new interpreters.
    pub fn import_time(&self) -> Duration {
        let once = |_| seconds(&time(self.interpreter.clone().args(["-c", IMPORT]).command()).1);
        let mut times = Vec::from_iter((0..21).map(once));
        times.sort();
        times[10]
    }
}

impl Drop for Python {
    fn drop(&mut self) {
        // This closes its input first, which ends it.
        _ = self.client.get_mut().0.wait();
    }
}

fn seconds(text: &str) -> Duration {
    Duration::from_secs_f64(text.trim().parse().unwrap())
}
