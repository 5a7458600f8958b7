//! An sshd on loopback with throwaway keys, and warm master connections to it, for benchmarks to compare with.

use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::harness::{Process, Sandbox, unused_address, wait_until};

/// A running sshd. Every host name leads to it, each over a connection of its own.
pub struct OpenSsh {
    /// The client's settings, for `ssh -F`.
    pub config: String,
    /// The listener, and then the masters.
    pub processes: Vec<Process>,
}

impl OpenSsh {
    /// Where sshd is, if it is installed.
    pub fn find() -> Option<PathBuf> {
        env::split_paths(&env::var_os("PATH")?).map(|dir| dir.join("sshd")).find(|sshd| sshd.exists())
    }

    /// Starts it, with a master for each of `h1` to `h{hosts}`.
    pub async fn start(sandbox: &Sandbox, hosts: usize) -> OpenSsh {
        OpenSsh::start_behind(sandbox, hosts, |address| address.into()).await
    }

    /// The same, with masters that dial what `way_to` makes of its address.
    pub async fn start_behind(sandbox: &Sandbox, hosts: usize, way_to: impl FnOnce(&str) -> String) -> OpenSsh {
        let (dir, address) = (sandbox.path("home"), unused_address());
        let dialled = way_to(&address);
        let (ip, port) = dialled.split_once(':').unwrap();
        for key in ["host_key", "user_key"] {
            let keygen = sandbox.program("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f"]);
            keygen.args([format!("{dir}/{key}")]).run().await.exits(0);
        }
        let write = |name: &str, text: String| {
            fs::write(format!("{dir}/{name}"), text).unwrap();
            format!("{dir}/{name}")
        };
        write("known_hosts", format!("sshd {}", fs::read_to_string(format!("{dir}/host_key.pub")).unwrap()));
        // With an empty home, bash has no start-up file to read for each command.
        let server = format!(
            "ListenAddress {address}\nHostKey {dir}/host_key\nAuthorizedKeysFile {dir}/user_key.pub\nPidFile none\n\
             StrictModes no\nAuthenticationMethods publickey\nSubsystem sftp internal-sftp\nSetEnv HOME={dir}\n"
        );
        // A client that found no master must fail, and not be timed over a cold connection.
        let client = format!(
            "HostName {ip}\nPort {port}\nIdentityFile none\nIdentitiesOnly yes\nHostKeyAlias sshd\n\
             UserKnownHostsFile {dir}/known_hosts\nBatchMode yes\nControlPath {dir}/master-%n\n"
        );
        let (server, config) = (write("sshd_config", server), write("ssh_config", client));
        let sshd =
            sandbox.program(OpenSsh::find().expect("OpenSSH's sshd is installed")).args(["-D", "-e", "-f", &server]);
        let mut processes = vec![sshd.spawn()];
        processes[0].wait_to_print("Server listening").await;
        for host in (1..=hosts).map(|number| format!("h{number}")) {
            let key = format!("{dir}/user_key");
            processes.push(sandbox.program("ssh").args(["-F", &config, "-i", &key, "-MN", &host]).spawn());
            wait_until("a master connection", || Path::new(&format!("{dir}/master-{host}")).exists()).await;
        }
        OpenSsh { config, processes }
    }
}
