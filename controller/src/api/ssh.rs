//! The `Ssh` service: it makes a session's run, and carries its streams between the client and the host.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use leasehand_model::records::RunRecord;
use leasehand_model::request::{Cancel, LoginId, Submission};
use leasehand_model::{Action, ControllerId, Ending, EventKind, HostName, Job, Login, RunId, Step, Stream, Workflow};
use leasehand_proto::v1::peers_client::PeersClient;
use leasehand_proto::v1::ssh_output::Body as FromHost;
use leasehand_proto::v1::ssh_request::Body as Up;
use leasehand_proto::v1::ssh_response::Body as Down;
use leasehand_proto::v1::{self, ssh_server::Ssh};
use leasehand_proto::{SSH_PIECE_BYTES, SSH_WINDOW, Wire};
use leasehand_transport::Backoff;
use tokio::sync::{Semaphore, oneshot};
use tokio::time::{sleep, timeout};
use tonic::{Code, Request, Status, Streaming};

use super::auth::Caller;
use super::forward::{self, Route};
use super::recording::{Recorded, Recorder};
use super::rendezvous::{HostEnd, Reservation};
use super::response_sink::{ResponseSink, Streamed};
use super::submission::request_hash;
use super::{Answer, Api, refused, scope};
use crate::node::Node;
use crate::pki::Peer;
use crate::reading::RunEvents;

const START_WITHIN: Duration = Duration::from_secs(10);
const ABANDON_WITHIN: Duration = Duration::from_secs(300);
const DEFAULT_WAIT: Duration = Duration::from_secs(30);
/// When the host's stream breaks, how long to wait for the job's end, which says why.
const REASON_WITHIN: Duration = Duration::from_secs(1);

#[tonic::async_trait]
impl Ssh for Api {
    type OpenStream = Streamed<v1::SshResponse>;
    type ReadRecordingStream = Streamed<v1::ReadRecordingResponse>;

    async fn read_recording(&self, request: Request<v1::ReadRecordingRequest>) -> Answer<Self::ReadRecordingStream> {
        self.send_recording(&Caller::of(&request)?, request.into_inner()).await
    }

    async fn open(&self, request: Request<Streaming<v1::SshRequest>>) -> Answer<Self::OpenStream> {
        let caller = Caller::of(&request)?;
        let (user, node) = (caller.name.clone(), self.0.clone());
        let address = request.extensions().get::<Peer>().map(|peer| peer.address);
        let mut client = request.into_inner();
        let first = timeout(START_WITHIN, client.message()).await.unwrap_or(Ok(None))?;
        let Some(Up::Start(mut start)) = first.and_then(|message| message.body) else {
            return Err(Status::invalid_argument("a session must begin with a start"));
        };
        let host = host_of(&start)?;
        // The leader does not know this caller's rights, so it is sent only a claim that holds.
        let play = caller.play()?.to_wire();
        let parent = match play {
            None => self.claimed_parent(&start.parent, &caller).await.unwrap_or_default(),
            Some(_) => None,
        };
        start.parent = parent.map(|run| run.to_string()).unwrap_or_default();
        let ticket = Some(request_hash(&user, &start.request_id)).filter(|hash| *hash != 0);
        let ticket = ticket.unwrap_or_else(|| fastrand::u64(1..));
        // The host may connect before the leader's answer gets here, so the client must be waiting for it before the
        // run is submitted.
        let reservation = node.rendezvous.reserve(ticket, host.clone(), address);
        let (controller, registration) =
            (node.address.clone(), node.registration.borrow().registered.map(|registered| registered.id.0));
        let (knows_recorded, login_key) = (start.knows_recorded, caller.login().unwrap_or_default().key);
        let asked =
            v1::SubmitSshRequest { user, start: Some(start), controller, ticket, registration, login_key, play };
        let submitted = match forward::find_leader(&node, false).await? {
            Route::Here => self.submit_ssh_here(asked).await?,
            Route::Leader(leader) => {
                let asked = forward::request(asked);
                leader.call(&node, |channel| async { PeersClient::new(channel).submit_ssh(asked).await }).await?
            }
        };
        let run = RunId::from_wire(submitted.into_inner().run)?;
        self.stream(|sink| async move {
            send(&sink, Down::Run(run.to_wire())).await?;
            let (record, _) = node.outline(run).await?;
            if let Some(policy) = record.recorded_by() {
                let notice = format!("this session is recorded, as policy {policy} asks\r\n");
                send(&sink, if knows_recorded { Down::RecordedBy(policy.into()) } else { Down::Stderr(notice.into()) })
                    .await?;
            }
            let mut finished = pin!(finished(node.clone(), &record, &sink));
            let (job, whole) = tokio::select! {
                biased;
                whole = carry(&node, reservation, &record, client, &sink) => match whole? {
                    true => (finished.await?, true),
                    false => (timeout(REASON_WITHIN, finished).await.map_err(|_| broken(&host))??, false),
                },
                job = &mut finished => (job?, false),
            };
            // A tool such as rsync takes an exit code to mean that it has had all the output. If some was lost with a
            // restarted agent, the code is therefore withheld.
            let ending = job.attempts.last().and_then(|attempt| attempt.result.as_ref()).map(|result| result.ending);
            if !whole && ending == Some(Ending::Exited) {
                return Err(broken(&host));
            }
            send(&sink, Down::Finished(job.to_wire())).await
        })
    }
}

impl Api {
    pub(super) async fn abandon_ssh_here(&self, request: v1::AbandonSshRequest) -> Answer<v1::Nothing> {
        self.serve(Cancel { runs: vec![RunId::from_wire(request.run)?], user: request.user, ..Default::default() })
            .await?;
        Ok(tonic::Response::new(v1::Nothing {}))
    }

    pub(super) async fn submit_ssh_here(&self, request: v1::SubmitSshRequest) -> Answer<v1::SubmitResponse> {
        let v1::SubmitSshRequest { user, start, controller, ticket, registration, login_key, play } = request;
        let caller = (!login_key.is_empty()).then(|| LoginId { user: user.clone(), key: login_key });
        let start = start.unwrap_or_default();
        let (host, mut step) = (host_of(&start)?, Step::default());
        let (terminal, tunnel) = (Wire::from_wire(start.terminal)?, Wire::from_wire(start.tunnel)?);
        let login = Login { command: start.command, terminal, controller, ticket, tunnel, recorded_by: None };
        step.id = "ssh".into();
        step.action = Action::Ssh(login);
        step.user = start.user;
        step.env = start.env;
        let mut workflow = Workflow::new(host.as_str(), step);
        workflow.override_reason = start.override_reason;
        workflow.expire = Some(start.wait_ms.map_or(DEFAULT_WAIT, Duration::from_millis));
        let submission =
            Submission { workflow, user, request: ticket, max_hosts: 1, attended: true, ..Default::default() };
        let (parent, attendant) = (start.parent.parse().ok(), registration.map(ControllerId));
        let play = Wire::from_wire(play)?;
        scope::with_login(caller, self.accept(Submission { parent, attendant, play, ..submission })).await
    }
}

/// Returns whether the job's output has all been passed on. It fails if that had to be recorded, and could not be.
async fn carry(
    node: &Arc<Node>,
    reservation: Reservation,
    run: &RunRecord,
    client: Streaming<v1::SshRequest>,
    sink: &ResponseSink<v1::SshResponse>,
) -> Result<bool, Status> {
    let Some(mut host) = reservation.wait_for_host().await.filter(|end| end.attempt.run == run.id) else {
        return Ok(false);
    };
    let Some(recorder) = Recorder::start(node, run).await? else {
        return Ok(copy(&mut host, client, sink, None).await);
    };
    let whole = tokio::select! {
        whole = copy(&mut host, client, sink, Some(&recorder)) => whole,
        () = recorder.failed() => false,
    };
    // The host reports the job's end only once its stream is dropped, so the recording is whole by then.
    recorder.finish().await.map(|()| whole)
}

async fn copy(
    HostEnd { input, output, .. }: &mut HostEnd,
    mut client: Streaming<v1::SshRequest>,
    sink: &ResponseSink<v1::SshResponse>,
    recorder: Option<&Recorder>,
) -> bool {
    let record = async |event| match recorder {
        Some(recorder) => recorder.record(event).await,
        None => true,
    };
    // Input waits here and not on the way, where the news that the client has gone would be stuck behind it.
    let window = Semaphore::new(SSH_WINDOW);
    let pass = async |body| _ = input.send(Ok(v1::SshRequest { body: Some(body) })).await;
    let up = async {
        while let Ok(Some(message)) = client.message().await {
            match message.body {
                Some(Up::Stdin(mut data)) => {
                    while !data.is_empty() {
                        if let Ok(permit) = window.acquire().await {
                            permit.forget();
                        }
                        pass(Up::Stdin(data.split_to(data.len().min(SSH_PIECE_BYTES)))).await;
                    }
                }
                Some(Up::Resize(size)) => {
                    record(Recorded::Resize(Wire::from_wire(size).unwrap_or_default())).await;
                    pass(Up::Resize(size)).await;
                }
                Some(body @ Up::EndStdin(_)) => pass(body).await,
                Some(Up::Start(_)) | None => {}
            }
        }
        std::future::pending().await
    };
    let down = async {
        while let Ok(Some(message)) = output.message().await {
            let (body, shown) = match message.body {
                Some(FromHost::Stdout(data)) => (Down::Stdout(data.clone()), Recorded::Output(Stream::Stdout, data)),
                Some(FromHost::Stderr(data)) => (Down::Stderr(data.clone()), Recorded::Output(Stream::Stderr, data)),
                Some(FromHost::Taken(pieces)) => {
                    window.add_permits((pieces as usize).min(SSH_WINDOW.saturating_sub(window.available_permits())));
                    continue;
                }
                Some(FromHost::End(_)) => return true,
                Some(FromHost::Arrival(_)) | None => continue,
            };
            if !record(shown).await || send(sink, body).await.is_err() {
                break;
            }
        }
        false
    };
    tokio::select! {
        whole = down => whole,
        whole = up => whole,
    }
}

/// Meanwhile it tells the client of approvals, for which a session may wait far longer than for any host.
async fn finished(node: Arc<Node>, record: &RunRecord, sink: &ResponseSink<v1::SshResponse>) -> Result<Job, Status> {
    let RunRecord { id: run, user, first_event, .. } = record;
    let (run, mut log) = (*run, RunEvents::new(node.clone(), *run, first_event - 1));
    let mut watch = None;
    loop {
        let events = log.next(true).await?.unwrap_or_default();
        for approval in events.iter().filter_map(|event| event.approval()) {
            watch.get_or_insert_with(|| cancel_if_abandoned(node.clone(), run, user.clone()));
            send(sink, Down::Approval(approval.clone().to_wire())).await?;
        }
        if let Some(watch) = watch.take_if(|_| events.iter().any(|event| event.job.is_some())) {
            _ = watch.send(());
        }
        if let Some(job) =
            events.iter().find(|event| event.kind == EventKind::JobFinished).and_then(|event| event.job.clone())
        {
            return Ok(job);
        } else if events.iter().any(|event| event.kind == EventKind::RunFinished) {
            // The job of a run that was stopped before it was approved has no event.
            return Ok(node.execution(run).await?.job(Default::default()));
        }
    }
}

/// A host ends a session whose client has gone. One that waits for approval has no host yet, and would be offered to
/// approvers for a day. So it is cancelled if the sender is dropped unused, as it is with the client's stream.
fn cancel_if_abandoned(node: Arc<Node>, run: RunId, user: String) -> oneshot::Sender<()> {
    let (sender, has_started) = oneshot::channel();
    let request = v1::AbandonSshRequest { run: run.to_wire(), user };
    tokio::spawn(async move {
        if has_started.await.is_err() {
            // If this fails too, the request expires by itself.
            _ = timeout(ABANDON_WITHIN, abandon(&node, request)).await;
        }
    });
    sender
}

/// Tries until a leader answers, since the client and the leader may have gone together.
async fn abandon(node: &Arc<Node>, request: v1::AbandonSshRequest) {
    let once = || async {
        match forward::find_leader(node, false).await? {
            Route::Here => Api(node.clone()).abandon_ssh_here(request.clone()).await,
            Route::Leader(leader) => {
                let request = forward::request(request.clone());
                leader.call(node, |channel| async { PeersClient::new(channel).abandon_ssh(request).await }).await
            }
        }
    };
    let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(2));
    let is_final = |answer: Answer<v1::Nothing>| !answer.is_err_and(|status| status.code() == Code::Unavailable);
    while !timeout(START_WITHIN, once()).await.is_ok_and(is_final) {
        sleep(backoff.next_delay()).await;
    }
}

fn host_of(start: &v1::SshStart) -> Result<HostName, Status> {
    start.host.parse::<HostName>().map_err(|error| refused(error.into()))
}

async fn send(sink: &ResponseSink<v1::SshResponse>, body: Down) -> Result<(), Status> {
    sink.send(v1::SshResponse { body: Some(body) }).await
}

fn broken(host: &HostName) -> Status {
    Status::unavailable(format!("the stream from host {host} broke"))
}
