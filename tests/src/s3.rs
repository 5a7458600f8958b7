//! A real S3 server on loopback: SeaweedFS, which conda-forge packages as `seaweedfs`.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::net::{Ipv4Addr, TcpListener};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use leasehand_controller::blobs::{Blobs, S3Settings};
use tempfile::TempDir;

const PATIENCE: Duration = Duration::from_secs(90);
const INSTALLED_UNDER_HOME: &str = ".cache/leasehand-tests/seaweedfs";
const BUCKET: &str = "leasehand";
const ACCESS_KEY: &str = "test-access-key";
const SECRET_KEY: &str = "test-secret-key";
const PORT_FLAGS: [&str; 8] = [
    "s3.port",
    "s3.port.grpc",
    "master.port",
    "master.port.grpc",
    "volume.port",
    "volume.port.grpc",
    "filer.port",
    "filer.port.grpc",
];

/// A `weed` process with one empty bucket. Dropping it kills the process and deletes its data.
pub struct S3Server {
    process: Child,
    ports: [u16; PORT_FLAGS.len()],
    dir: TempDir,
}

impl S3Server {
    /// Starts the server and waits until it stores a blob.
    ///
    /// Without `weed` on `PATH` or in `~/.cache/leasehand-tests/seaweedfs` this skips the test and returns `None`.
    pub async fn start() -> Option<Self> {
        let Some(weed) = find_weed() else {
            let remedy = format!("micromamba create -y -p ~/{INSTALLED_UNDER_HOME} -c conda-forge seaweedfs");
            crate::skip(&format!("`weed`, to serve S3: {remedy}"));
            return None;
        };
        let dir = tempfile::Builder::new().prefix("leasehand-s3-").tempdir().unwrap();
        let identities = serde_json::json!({"identities": [{
            "name": "test",
            "credentials": [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}],
            "actions": ["Admin", "Read", "Write", "List"],
        }]});
        fs::write(dir.path().join("s3.json"), identities.to_string()).unwrap();
        let ports = free_ports();
        let log = File::create(dir.path().join("log")).unwrap();
        let process = Command::new(weed)
            .env_clear()
            .env("HOME", dir.path())
            .env("TMPDIR", dir.path())
            .current_dir(dir.path())
            .args(["server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"])
            .args(["-master.peers=none", "-master.volumeSizeLimitMB=256", "-volume.max=32", "-volume.minFreeSpace=0"])
            .args(["-s3", "-s3.ip.bind=127.0.0.1", "-s3.config=s3.json", "-s3.port.iceberg=0"])
            .args(["-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"])
            .args(PORT_FLAGS.iter().zip(ports).map(|(flag, port)| format!("-{flag}={port}")))
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(log)
            .spawn()
            .unwrap();
        let mut server = Self { process, ports, dir };
        server.wait_until_storing().await;
        Some(server)
    }

    /// `s3://BUCKET/PREFIX`.
    pub fn location(&self, prefix: &str) -> String {
        format!("s3://{BUCKET}/{prefix}")
    }

    /// The settings for [`Blobs::open_s3`].
    pub fn settings(&self) -> S3Settings {
        S3Settings {
            endpoint: Some(self.endpoint()),
            access_key_id: Some(ACCESS_KEY.into()),
            secret_access_key: Some(SECRET_KEY.into()),
            ..S3Settings::default()
        }
    }

    /// The same settings, as a controller's environment.
    pub fn environment(&self) -> [(&'static str, String); 3] {
        [
            ("AWS_ENDPOINT_URL_S3", self.endpoint()),
            ("AWS_ACCESS_KEY_ID", ACCESS_KEY.into()),
            ("AWS_SECRET_ACCESS_KEY", SECRET_KEY.into()),
        ]
    }

    /// The server's process id.
    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    /// The host and port at which it serves S3.
    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.ports[0])
    }

    fn endpoint(&self) -> String {
        format!("http://{}", self.address())
    }

    /// An admin's first write also makes the bucket.
    async fn wait_until_storing(&mut self) {
        let blobs = Blobs::open_s3(&self.location(""), &self.settings()).unwrap();
        let deadline = Instant::now() + PATIENCE;
        while let Err(error) = blobs.put("ready", vec![0; 1 << 16].into()).await {
            if Instant::now() > deadline || self.process.try_wait().unwrap().is_some() {
                panic!("weed did not start: {error}\n{}", fs::read_to_string(self.dir.path().join("log")).unwrap());
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        blobs.delete("ready").await.unwrap();
    }
}

impl Drop for S3Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
        // No flag moves these sockets.
        for (flag, port) in PORT_FLAGS.iter().zip(self.ports) {
            if let Some(service) = flag.strip_suffix(".port.grpc") {
                let _ = fs::remove_file(format!("/tmp/seaweedfs-{service}-grpc-{port}.sock"));
            }
        }
    }
}

fn find_weed() -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let installed = std::env::home_dir().map(|home| home.join(INSTALLED_UNDER_HOME).join("bin"));
    std::env::split_paths(&path).chain(installed).map(|dir| dir.join("weed")).find(|weed| weed.is_file())
}

/// These lie below the range that the kernel gives to other tests' sockets, which could take one before the server does.
fn free_ports<const N: usize>() -> [u16; N] {
    let mut random = fastrand::Rng::with_seed(RandomState::new().hash_one(()));
    let mut tries = (0..1000).map(|_| TcpListener::bind((Ipv4Addr::LOCALHOST, random.u16(20_000..32_000))));
    let held = [(); N].map(|()| tries.find_map(Result::ok).expect("a loopback port is free"));
    held.map(|port| port.local_addr().unwrap().port())
}
