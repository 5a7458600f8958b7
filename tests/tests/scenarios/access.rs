//! Who may call what.

use std::path::Path;
use std::time::Duration;

use futures::{StreamExt, stream};
use leasehand_client::{Bytes, Content, HostChange, JobState, Outcome, Stream};
use leasehand_controller::pki::Authority;
use leasehand_proto::v1::agent_message::Body;
use leasehand_proto::v1::agents_client::AgentsClient;
use leasehand_proto::v1::enrolment_client::EnrolmentClient;
use leasehand_proto::{DESCRIPTORS, PROTOCOL, Wire, v1};
use leasehand_tests::harness::{Cluster, GATE, in_time};
use leasehand_transport::{Credentials, Dialer, JoinToken, Kind, PrivateKey, Trust};
use prost::Message;
use prost_types::FileDescriptorSet;
use tonic::transport::Channel;
use tonic::{Code, Request, Status};

use crate::noise;

const STANDARD_RPCS: [&str; 3] = [
    "/grpc.health.v1.Health/Check",
    "/grpc.health.v1.Health/Watch",
    "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
];

/// Every RPC in the protos, with the one kind of caller that it is for, or none if it is for those with no certificate.
pub fn rpcs() -> Vec<(String, Option<Kind>)> {
    let mut rpcs = Vec::new();
    for file in FileDescriptorSet::decode(DESCRIPTORS).unwrap().file {
        for service in &file.service {
            let caller = match service.name() {
                "Enrolment" | "Logins" => None,
                "Agents" => Some(Kind::Host),
                "Peers" => Some(Kind::Controller),
                _ => Some(Kind::User),
            };
            let path = |method: &str| format!("/{}.{}/{method}", file.package(), service.name());
            rpcs.extend(service.method.iter().map(|method| (path(method.name()), caller)));
        }
    }
    assert!(rpcs.iter().any(|(path, _)| path == "/leasehand.v1.Runs/Submit"), "{rpcs:?}");
    rpcs
}

/// Sends one empty message, which every RPC can decode, and returns the code that comes back first.
pub async fn probe(channel: &Channel, path: &str) -> Code {
    let mut grpc = tonic::client::Grpc::new(channel.clone());
    let call = async {
        grpc.ready().await.unwrap();
        let codec = tonic_prost::ProstCodec::<(), ()>::default();
        grpc.streaming(Request::new(stream::iter([()])), path.parse().unwrap(), codec).await?.get_mut().message().await
    };
    in_time(path, call).await.map_or_else(|status: Status| status.code(), |_| Code::Ok)
}

pub fn is_refusal(code: Code) -> bool {
    matches!(code, Code::Unauthenticated | Code::PermissionDenied)
}

pub async fn dial(cluster: &Cluster, trust: Trust<'_>) -> Channel {
    Dialer::new(trust).unwrap().with_timeout(Duration::from_secs(30)).connect(&cluster.addresses[0]).await.unwrap()
}

fn admin(cluster: &Cluster) -> Credentials {
    Credentials::load(Path::new(&cluster.profile())).unwrap()
}

fn authority(cluster: &Cluster) -> Authority {
    Authority::open(Path::new(&cluster.controllers[0].dir)).unwrap()
}

/// Enrols a host for which the test itself speaks.
async fn enrol(cluster: &Cluster, name: &str, token: &JoinToken) -> Result<Credentials, Status> {
    let key = PrivateKey::generate().unwrap();
    let request = v1::EnrolRequest {
        token_id: token.id.clone(),
        token_secret: token.secret.clone(),
        name: name.into(),
        signing_request: key.signing_request().unwrap().into(),
    };
    let issued = EnrolmentClient::new(dial(cluster, Trust::Pinned(token)).await).enrol(request).await?.into_inner();
    Ok(Credentials::new(key, &issued.certificate, &issued.authorities, Vec::new()).unwrap())
}

pub async fn new_host(cluster: &Cluster, name: &str) -> Credentials {
    enrol(cluster, name, &cluster.token(&[]).await.parse().unwrap()).await.unwrap()
}

#[tokio::test]
async fn every_rpc_serves_its_own_kind_of_caller_and_refuses_all_others() {
    let cluster = Cluster::start(0).await;
    let (user, host) = (admin(&cluster), new_host(&cluster, "probe").await);
    let controller = authority(&cluster).own_credentials(&[]).unwrap();
    let callers = [
        (None, Trust::Anonymous(&user)),
        (Some(Kind::User), Trust::Mutual(&user)),
        (Some(Kind::Host), Trust::Mutual(&host)),
        (Some(Kind::Controller), Trust::Mutual(&controller)),
    ];
    for (kind, trust) in callers {
        let channel = dial(&cluster, trust).await;
        for (path, meant_for) in rpcs() {
            let code = probe(&channel, &path).await;
            let adds_a_user = ["/AddUser", "/RekeyUser", "/RequireFeatures"].iter().any(|call| path.ends_with(call));
            let right = match meant_for {
                None => is_refusal(code) || code == Code::InvalidArgument,
                _ if meant_for == kind || adds_a_user && kind == Some(Kind::Controller) => {
                    !is_refusal(code) && code != Code::Unimplemented
                }
                _ => is_refusal(code),
            };
            assert!(right, "{path} answers {kind:?} with {code:?}");
        }
        for path in STANDARD_RPCS {
            let code = probe(&channel, path).await;
            assert!(is_refusal(code) == kind.is_none() && code != Code::Unimplemented, "{path}, {kind:?}: {code:?}");
        }
        assert_ne!(probe(&channel, "/leasehand.v1.Runs/Unheard").await, Code::Ok);
    }
}

#[tokio::test]
async fn a_certificate_whose_key_is_not_on_record_opens_nothing() {
    let cluster = Cluster::start(0).await;
    let (authority, revoked) = (authority(&cluster), new_host(&cluster, "revoked").await);
    new_host(&cluster, "h1").await;
    cluster.client.change_hosts("revoked", HostChange::Revoke).await.unwrap();
    let namesake = |kind, name| {
        let key = PrivateKey::generate().unwrap();
        let request = authority.inspect(&key.signing_request().unwrap()).unwrap();
        let certificate = authority.issue(&request, kind, name, Duration::from_secs(3600)).unwrap();
        Credentials::new(key, &certificate, authority.ca_pem(), Vec::new()).unwrap()
    };
    for stranger in [namesake(Kind::User, "admin"), namesake(Kind::Host, "h1"), revoked] {
        let who = stranger.identity();
        let channel = dial(&cluster, Trust::Mutual(&stranger)).await;
        for (path, _) in rpcs().iter().filter(|(_, meant_for)| meant_for.is_some()) {
            let code = probe(&channel, path).await;
            assert!(is_refusal(code), "{path} answers {} with {code:?}", who.name);
        }
        let signing_request = stranger.signing_request().unwrap().into();
        let renewal = v1::RenewRequest { name: who.name.clone(), user: who.kind == Kind::User, signing_request };
        let answer = EnrolmentClient::new(dial(&cluster, Trust::Anonymous(&stranger)).await).renew(renewal).await;
        assert!(is_refusal(answer.unwrap_err().code()), "{}", who.name);
    }
}

#[tokio::test]
async fn enrolment_needs_the_secret_of_a_live_token_and_a_free_name() {
    let cluster = Cluster::start(1).await;
    let token: JoinToken = cluster.token(&[]).await.parse().unwrap();
    let guessed = JoinToken { secret: JoinToken::generate(&token.ca).secret, ..token.clone() };
    assert!(is_refusal(enrol(&cluster, "new", &guessed).await.unwrap_err().code()));
    assert!(enrol(&cluster, "H1", &token).await.unwrap_err().message().contains("h1"));
    cluster.cli(["token", "revoke", &token.id]).run().await.exits(0);
    assert!(is_refusal(enrol(&cluster, "new", &token).await.unwrap_err().code()));
    assert_eq!(cluster.cli(["hosts", "--names"]).run().await.exits(0).stdout, "h1\n");
}

#[tokio::test]
async fn an_agent_cannot_speak_of_anothers_attempt() {
    let cluster = Cluster::start(1).await;
    let mut step = cluster.shell(&format!("echo $$ > main; {GATE}; seq 2000; exit 7"));
    let Content::Uploaded(input) = cluster.client.content(noise(100_000)).await.unwrap() else {
        panic!("not uploaded")
    };
    step.stdin = Some(Content::Uploaded(input.clone()));
    let run = cluster.submit("h1", step).await;
    cluster.sandbox.pid_in("main").await;
    let attempt = cluster.wait_for_job(run, "an attempt", |job| !job.attempts.is_empty()).await.attempts[0].id;

    let other = new_host(&cluster, "other").await;
    let mut agents = AgentsClient::new(dial(&cluster, Trust::Mutual(&other)).await);
    let denied = |status: Status| is_refusal(status.code()) || status.code() == Code::NotFound;
    let data = Bytes::from_static(b"forged\n");
    let chunk =
        v1::Chunk { attempt: attempt.to_string(), stream: Stream::Stdout.to_wire(), data, ..Default::default() };
    assert!(denied(agents.put_output(chunk).await.unwrap_err()));
    let download = v1::DownloadRequest {
        attempt: attempt.to_string(),
        upload: input.to_wire(),
        offset: 0,
        entries: Vec::new(),
        ..Default::default()
    };
    assert!(denied(async { agents.download(download).await?.get_mut().message().await }.await.unwrap_err()));

    let (send, mut outgoing) = tokio::sync::mpsc::channel(4);
    let hello = v1::Hello {
        instance: Some(v1::Instance { boot: "boot".into(), directory: "directory".into() }),
        number: 1,
        slots: 1,
        ..Default::default()
    };
    send.try_send(Body::Attach(v1::Attach { protocol: PROTOCOL, hello: Some(hello), ..Default::default() })).unwrap();
    let messages = stream::poll_fn(move |cx| outgoing.poll_recv(cx)).map(|body| v1::AgentMessage { body: Some(body) });
    let mut link = agents.link(messages).await.unwrap().into_inner();
    let attached = in_time("the attach", link.message()).await.unwrap().unwrap();
    assert!(matches!(attached.body, Some(v1::gateway_message::Body::Attached(_))));
    let mut success = Outcome::default();
    (success.ran, success.exit_code) = (true, Some(0));
    send.try_send(Body::Report(v1::Report { attempt: attempt.to_string(), outcome: success.to_wire() })).unwrap();
    // The acknowledgement, or the end of the stream, shows that the report has been read.
    send.try_send(Body::Heartbeat(1)).unwrap();
    while let Ok(Some(message)) = in_time("an acknowledgement", link.message()).await
        && !matches!(message.body, Some(v1::gateway_message::Body::Ack(_)))
    {}

    cluster.open_gate();
    let ended = cluster.transcript(run).await;
    assert_eq!((ended.job().state, ended.job().exit_code()), (JobState::Failed, Some(7)));
    assert!(ended.stdout().lines().eq((1..=2000).map(|n| n.to_string())));
}

#[tokio::test]
async fn a_host_can_store_no_more_output_than_its_attempt_allows() {
    let cluster = Cluster::start(1).await;
    let mut step = cluster.shell(&format!("{GATE}; seq 2000"));
    step.max_output = Some(10_000);
    let run = cluster.submit("h1", step).await;
    let attempt = cluster.wait_for_job(run, "an attempt", |job| !job.attempts.is_empty()).await.attempts[0].id;
    let host = Credentials::load(Path::new(&cluster.agent_dir("h1"))).unwrap();
    let mut agents = AgentsClient::new(dial(&cluster, Trust::Mutual(&host)).await);
    let mut put = async |offset, length| {
        let (attempt, stream, data) = (attempt.to_string(), Stream::Stdout.to_wire(), noise(length).into());
        let answer = agents.put_output(v1::Chunk { attempt, stream, offset, data, ..Default::default() }).await;
        answer.map_or_else(|status| status.code(), |_| Code::Ok)
    };
    assert_eq!(put(0, 10_001).await, Code::OutOfRange);
    cluster.open_gate();
    let printed = cluster.transcript(run).await.stdout();
    assert_eq!(put(printed.len() as u64, 1).await, Code::OutOfRange);
    assert_eq!(put(0, 100).await, Code::Ok);
    assert_eq!(cluster.transcript(run).await.stdout(), printed);
}
