//! A controller takes nothing from a host on trust, and gives a host no artifact that its attempt does not sync.

use std::path::Path;
use std::time::Duration;

use futures::{StreamExt, stream};
use leasehand_client::{AttemptId, JobState, Step, Upload};
use leasehand_proto::v1::agents_client::AgentsClient;
use leasehand_proto::v1::artifacts_client::ArtifactsClient;
use leasehand_proto::v1::save_artifact_request::Body;
use leasehand_proto::v1::{EntryKind, SaveArtifactRequest, SaveArtifactResponse, SavedBlob, TreeEntry};
use leasehand_proto::{Wire, v1};
use leasehand_tests::harness::{Cluster, in_time};
use leasehand_transport::{Credentials, Trust, fingerprint};
use prost::Message;
use tonic::transport::Channel;
use tonic::{Code, Status, Streaming};

use super::{carry_out, deploy, save, save_with, submit};
use crate::access::dial;
use crate::sync::{put, source};

async fn dial_as(cluster: &Cluster, dir: &str) -> Channel {
    dial(cluster, Trust::Mutual(&Credentials::load(Path::new(dir)).unwrap())).await
}

/// Asks for the artifact `app` as the user with this profile, without listing it first.
pub async fn read_as(cluster: &Cluster, profile: &str, run: &str) -> Result<(), Code> {
    let mut artifacts = ArtifactsClient::new(dial_as(cluster, &cluster.sandbox.path(profile)).await);
    let request = v1::ReadArtifactRequest { run: run.into(), name: "app".into(), offset: 0 };
    artifacts.read_artifact(request).await.map(drop).map_err(|status| status.code())
}

/// Two hosts, of which `h1` is frozen with a lease that outlasts the test. The test speaks for it.
async fn with_frozen_host() -> Cluster {
    let cluster = Cluster::builder().hosts(2).lease(Duration::from_secs(300)).start().await;
    cluster.agents[0].freeze().await;
    cluster
}

async fn start(cluster: &Cluster, step: Step) -> AttemptId {
    let run = submit(cluster, [step]).await;
    cluster.wait_for_job(run, "the job to start", |job| job.state == JobState::Running).await.attempts[0].id
}

/// Sends these messages, and then leaves the call open. So an answer shows that the controller needed no more.
async fn open(
    cluster: &Cluster,
    host: &str,
    attempt: AttemptId,
    rest: Vec<Body>,
) -> Result<Streaming<SaveArtifactResponse>, Status> {
    let mut agents = AgentsClient::new(dial_as(cluster, &cluster.agent_dir(host)).await);
    let bodies = [Body::Attempt(attempt.to_string())].into_iter().chain(rest);
    let requests: Vec<_> = bodies.map(|body| SaveArtifactRequest { body: Some(body) }).collect();
    Ok(agents.save_artifact(stream::iter(requests).chain(stream::pending())).await?.into_inner())
}

async fn send(cluster: &Cluster, host: &str, attempt: AttemptId, rest: Vec<Body>) -> Result<(), Status> {
    in_time("an answer", async { open(cluster, host, attempt, rest).await?.message().await }).await.map(drop)
}

fn upload(content: &[u8]) -> v1::Upload {
    v1::Upload { sha256: fingerprint(content), size: content.len() as u64 }
}

fn announce(upload: v1::Upload) -> Body {
    Body::Blob(SavedBlob { upload: Some(upload), files: Vec::new() })
}

fn data(content: &[u8]) -> Body {
    Body::Data(content.to_vec().into())
}

/// A tree with one file, `a`, of this content.
fn listing(content: &[u8]) -> v1::Manifest {
    let digest = fingerprint(content);
    let sha256 = (0..32).map(|at| u8::from_str_radix(&digest[2 * at..][..2], 16).unwrap()).collect();
    let top = TreeEntry { kind: EntryKind::Directory.into(), mode: 0o755, ..Default::default() };
    let (kind, size) = (EntryKind::File.into(), content.len() as u64);
    let file = TreeEntry { path: "a".into(), kind, size, sha256, ..top.clone() };
    v1::Manifest { version: 1, entries: vec![top, file], blobs: vec![upload(content)], excludes: Vec::new() }
}

fn manifest(manifest: &v1::Manifest) -> Vec<Body> {
    let encoded = manifest.encode_to_vec();
    vec![Body::Manifest(upload(&encoded)), data(&encoded)]
}

/// A whole save of that tree, after `tamper` has had its manifest.
fn whole(content: &[u8], tamper: impl FnOnce(&mut v1::Manifest)) -> Vec<Body> {
    let mut listing = listing(content);
    tamper(&mut listing);
    [vec![announce(upload(content)), data(content)], manifest(&listing)].concat()
}

#[tokio::test]
async fn what_a_host_sends_is_refused_unless_it_is_one_plain_tree_that_it_sent_whole() {
    let cluster = with_frozen_host().await;
    put(&cluster, "secret", "secret");
    source(&cluster, "secret").await;
    let mut step = save(&cluster, "src");
    step.max_output = Some(1 << 20);
    let attempt = start(&cluster, step).await;
    let sized = |size| v1::Upload { size, ..upload(b"") };
    let with_twin = |it: &mut v1::Manifest| it.entries.push(TreeEntry { path: "b".into(), ..it.entries[1].clone() });
    let forged =
        |content: &[u8]| [vec![announce(upload(content)), data(b"forged")], manifest(&listing(content))].concat();
    for (expected, messages) in [
        ("other blobs than those that were sent", manifest(&listing(b"secret"))),
        ("differ from those announced", forged(b"secret")),
        ("differ from those announced", forged(b"unseen")),
        ("overlaps another", whole(b"own", with_twin)),
        ("plain relative path", whole(b"own", |it| it.entries[1].path = "../a".into())),
        ("128 levels", whole(b"own", |it| it.entries[1].path = ["a"; 129].join("/").into())),
        ("set-id", whole(b"own", |it| it.entries[1].mode = 0o4755)),
        ("not a file, directory or link", whole(b"own", |it| it.entries[1].set_kind(EntryKind::Template))),
        ("excludes", whole(b"own", |it| it.excludes.push("*".into()))),
        ("the step's limit of 1MiB", vec![announce(sized(2 << 20))]),
        ("may have 1 to", vec![announce(sized(u64::MAX))]),
        ("a manifest may have 64MiB", vec![Body::Manifest(sized(65 << 20))]),
        ("wrong size", vec![announce(upload(b"own")), data(b"o")]),
        ("out of place", vec![data(b"own")]),
    ] {
        let refusal = send(&cluster, "h1", attempt, messages).await.unwrap_err();
        assert!(
            refusal.code() == Code::InvalidArgument && refusal.message().contains(expected),
            "{expected}: {refusal}"
        );
    }
    send(&cluster, "h1", attempt, whole(b"own", |_| {})).await.unwrap();
    // It becomes the run's only when its attempt has succeeded.
    assert_eq!(cluster.client.artifacts(&attempt.run.to_string()).await.unwrap(), []);
}

#[tokio::test]
async fn only_a_running_save_on_the_calling_host_may_send_and_only_once_at_a_time() {
    let cluster = with_frozen_host().await;
    let (saving, other) = (start(&cluster, save(&cluster, "src")).await, start(&cluster, Step::shell("true")).await);
    for (host, attempt) in [("h2", saving), ("h1", other)] {
        let refusal = send(&cluster, host, attempt, whole(b"own", |_| {})).await.unwrap_err();
        assert_eq!(refusal.code(), Code::PermissionDenied, "{refusal}");
    }
    let mut earlier = open(&cluster, "h1", saving, Vec::new()).await.unwrap();
    let mut later = open(&cluster, "h1", saving, Vec::new()).await.unwrap();
    assert_eq!(in_time("the earlier call to end", earlier.message()).await.unwrap_err().code(), Code::Aborted);

    cluster.client.cancel(&saving.run.to_string()).await.unwrap();
    cluster.agents[0].thaw();
    cluster.transcript(saving.run).await;
    assert!(in_time("the later call to end", later.message()).await.is_err());
    assert_eq!(send(&cluster, "h1", saving, whole(b"own", |_| {})).await.unwrap_err().code(), Code::PermissionDenied);
}

#[tokio::test]
async fn a_host_can_download_only_the_artifact_that_its_attempt_syncs() {
    let cluster = Cluster::start(2).await;
    put(&cluster, "app", "app");
    put(&cluster, "keys", "keys");
    let save_keys = save_with(&cluster, "keys", |save| save.name = "keys".into());
    let run = carry_out(&cluster, [save(&cluster, "app"), save_keys, deploy(&cluster, "h2", "dest")]).await.run().id;
    let (_, jobs) = cluster.client.run_with_jobs(&run.to_string()).await.unwrap();
    let trees = Vec::from_iter(cluster.client.artifacts(&run.to_string()).await.unwrap().into_iter().map(|it| it.tree));
    let download = async |host: &str, job: usize, upload: &Upload| {
        let mut agents = AgentsClient::new(dial_as(&cluster, &cluster.agent_dir(host)).await);
        let (attempt, upload) = (jobs[job].attempts[0].id.to_string(), upload.clone().to_wire());
        let request = v1::DownloadRequest { attempt, upload, offset: 0, entries: vec![0], ..Default::default() };
        let first = async { agents.download(request).await?.get_mut().message().await }.await;
        first.map(|piece| piece.unwrap().data).map_err(|status| status.code())
    };
    assert_eq!(download("h2", 2, &trees[0]).await.unwrap(), "app");
    for (host, job, tree) in [("h2", 2, 1), ("h1", 2, 0), ("h1", 0, 0)] {
        assert_eq!(download(host, job, &trees[tree]).await, Err(Code::PermissionDenied), "{host} {job} {tree}");
    }
}
