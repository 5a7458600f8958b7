//! What a sync stores in the cluster, for how long, and who may read it.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::time::Duration;

use leasehand_client::{HostState, JobState, Schedule, SourceOptions, SourceProgress, Upload, Workflow};
use leasehand_proto::v1::agents_client::AgentsClient;
use leasehand_proto::{Wire, v1};
use leasehand_tests::harness::{Cluster, wait_until};
use leasehand_transport::{Credentials, Trust, fingerprint};
use tonic::Code;

use super::{changes, put, snapshot, source, step, sync};
use crate::access::dial;
use crate::noise;

pub fn uploads(cluster: &Cluster) -> String {
    let shared = cluster.controllers.len() > 1;
    cluster.sandbox.path(if shared { "blobs/uploads" } else { "controller-0/blobs/uploads" })
}

/// The digests of the uploads.
pub fn stored(cluster: &Cluster) -> BTreeSet<String> {
    let folders = fs::read_dir(uploads(cluster)).into_iter().flatten().flatten();
    folders.map(|folder| folder.file_name().into_string().unwrap()).collect()
}

/// The file that holds the start of the upload with this content.
pub fn first_part(cluster: &Cluster, content: &[u8]) -> String {
    let folder = format!("{}/{}", uploads(cluster), fingerprint(content));
    let done = fs::read_to_string(format!("{folder}/done")).unwrap();
    format!("{folder}/{}/00000000", done.split(' ').next().unwrap())
}

/// Freezes a source, and returns how many bytes of content that sent.
pub async fn bytes_uploaded(cluster: &Cluster, src: &str) -> u64 {
    let mut sent = 0;
    let tell = |news: SourceProgress<'_>| {
        if let SourceProgress::Uploaded { done, .. } = news {
            sent = done;
        }
    };
    cluster.client.source_with(cluster.sandbox.work(src), &SourceOptions::default(), tell).await.unwrap();
    sent
}

#[tokio::test]
async fn content_is_uploaded_once_and_not_sent_to_a_host_that_has_it() {
    let cluster = Cluster::start(1).await;
    let (large, other) = (noise(400_000), noise(500_000));
    put(&cluster, "src/large", &large);
    put(&cluster, "src/twin", &large);
    put(&cluster, "src/small", "small");
    assert_eq!(bytes_uploaded(&cluster, "src").await, 400_005);
    assert_eq!(bytes_uploaded(&cluster, "src").await, 0);
    changes(&cluster, "src", "dest", &[]).await;
    put(&cluster, "src/other", &other);
    assert_eq!(bytes_uploaded(&cluster, "src").await, 500_000);

    // With the stored copy damaged, only a host that is sent it can fail.
    fs::write(first_part(&cluster, &large), vec![0; large.len()]).unwrap();
    assert_eq!(changes(&cluster, "src", "dest", &[]).await, ["created dest/other"]);
    put(&cluster, "dest/twin", "old");
    let before = snapshot(cluster.sandbox.work("dest"));
    sync(&cluster, "src", "dest", &[]).await.exits(1).says("does not match its SHA-256");
    assert_eq!(snapshot(cluster.sandbox.work("dest")), before);
}

#[tokio::test]
async fn a_host_can_download_only_what_its_own_attempts_manifest_names() {
    let cluster = Cluster::start(2).await;
    put(&cluster, "mine", "mine");
    put(&cluster, "other", "other");
    let (mine, other) = (source(&cluster, "mine").await, source(&cluster, "other").await);
    let ended = cluster.execute("h1", step(&cluster, mine.clone(), "dest")).await;
    let download = async |host: &str, upload: Upload, entries: &[u32]| {
        let credentials = Credentials::load(Path::new(&cluster.agent_dir(host))).unwrap();
        let mut agents = AgentsClient::new(dial(&cluster, Trust::Mutual(&credentials)).await);
        let attempt = ended.job().attempts[0].id.to_string();
        let request = v1::DownloadRequest {
            attempt,
            upload: upload.to_wire(),
            offset: 1,
            entries: entries.into(),
            ..Default::default()
        };
        let first = async { agents.download(request).await?.get_mut().message().await }.await;
        first.map(|piece| piece.unwrap().data).map_err(|status| status.code())
    };
    assert_eq!(download("h1", mine.tree.clone(), &[0]).await.unwrap(), "ine");
    assert_eq!(download("h1", mine.tree.clone(), &[1]).await, Err(Code::InvalidArgument));
    assert_eq!(download("h2", mine.tree, &[0]).await, Err(Code::PermissionDenied));
    assert_eq!(download("h1", other.tree, &[0]).await, Err(Code::PermissionDenied));
    assert_eq!(download("h1", Upload::new(fingerprint(b"other"), 5), &[]).await, Err(Code::PermissionDenied));
}

#[tokio::test]
async fn retention_keeps_what_live_manifests_name_and_expired_content_is_noticed() {
    let mut cluster = Cluster::builder().controller_args(["--retain", "5s"]).start().await;
    cluster.agents[0].stop().await;
    cluster.wait_for_host("h1", HostState::Offline).await;
    let mut workflows = Vec::new();
    for name in ["waiting", "scheduled", "unused"] {
        put(&cluster, name, name);
        let mut workflow = Workflow::new("h1", step(&cluster, source(&cluster, name).await, "dest/"));
        workflow.wait_online = Duration::from_secs(600);
        workflows.push(workflow);
    }
    let run = cluster.client.submit(workflows[0].clone()).await.unwrap().run;
    let mut schedule = Schedule::default();
    (schedule.name, schedule.cron, schedule.workflow) = ("rare".into(), "0 0 29 2 *".into(), workflows[1].clone());
    cluster.client.put_schedule(schedule).await.unwrap();

    let mut expected = stored(&cluster);
    let unused_tree = &workflows[2].trees().next().unwrap().sha256;
    assert!(expected.remove(&fingerprint(b"unused")));
    // The unused manifest alone stays new. Its content ages last, so a sweep that takes it has seen the rest old.
    for digest in expected.iter().filter(|digest| *digest != unused_tree).chain([&fingerprint(b"unused")]) {
        let folder = format!("{}/{digest}", uploads(&cluster));
        let age = [&folder, "-type", "f", "-exec", "touch", "-c", "-d", "2 hours ago", "{}", "+"];
        cluster.sandbox.program("find").args(age).run().await;
    }
    wait_until("the unused content to go", || !stored(&cluster).contains(&fingerprint(b"unused"))).await;
    let refusal = cluster.client.submit(workflows[2].clone()).await.unwrap_err();
    assert!(refusal.to_string().contains("is not stored"), "{refusal}");

    cluster.agents[0].restart();
    assert_eq!(cluster.transcript(run).await.job().state, JobState::Succeeded);
    assert_eq!((cluster.sandbox.read("dest/waiting"), stored(&cluster)), ("waiting".into(), expected));
    changes(&cluster, "unused", "dest/", &[]).await;
    assert_eq!(cluster.sandbox.read("dest/unused"), "unused");
}
