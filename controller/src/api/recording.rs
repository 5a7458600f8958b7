//! Stores the output of the sessions that a policy has recorded, and reads it back.
//!
//! The client's controller records, since the host may be the recorded user's to change. Input is not kept, because
//! people type passwords there.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use leasehand_model::records::RunRecord;
use leasehand_model::syntax::format_size;
use leasehand_model::{Action, Login, Role, RunId, Stream, TerminalSize};
use leasehand_proto::v1;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout_at};
use tonic::Status;

use super::auth::Caller;
use super::response_sink::Streamed;
use super::{Answer, Api, refused};
use crate::asciicast::Encoder;
use crate::chunks::{self, Cause};
use crate::node::Node;

/// A session with a terminal is ended at this size, so that nothing in it goes unrecorded.
const MAX_TERMINAL_BYTES: u64 = 1 << 30;
/// One without is usually a transfer. It goes on past this size, and its recording says that the rest is left out.
const MAX_PIPED_BYTES: u64 = 16 << 20;
/// Output is stored at the latest so long after it has passed, which is what the death of a controller can lose.
const STORE_WITHIN: Duration = Duration::from_secs(2);
const CHUNK_BYTES: usize = 512 << 10;
/// What may wait while a chunk is stored. Past that the session waits too.
const BACKLOG: usize = 32;

pub enum Recorded {
    Output(Stream, Bytes),
    Resize(TerminalSize),
}

/// Records one session. Its task outlives a client that goes, for as long as it takes to store the rest.
pub struct Recorder {
    events: mpsc::Sender<(Instant, Recorded)>,
    task: JoinHandle<Result<(), Status>>,
}

struct Writer {
    node: Arc<Node>,
    run: RunId,
    encoder: Encoder,
    stored: u64,
}

impl Recorder {
    /// None for a session that is not to be recorded. The start is stored before this returns, so that a session whose
    /// recording cannot be stored passes no input or output. Its command may have started by then.
    pub async fn start(node: &Arc<Node>, run: &RunRecord) -> Result<Option<Recorder>, Status> {
        let login = run.workflow.all_steps().find_map(|step| match &step.action {
            Action::Ssh(login @ Login { recorded_by: Some(_), .. }) => Some(login),
            _ => None,
        });
        let Some(login) = login else { return Ok(None) };
        let title = format!("{} on {}, run {}", run.user, run.workflow.hosts, run.id);
        let encoder = Encoder::new(login, &title, crate::clock::now().wall);
        let (mut writer, began) = (Writer { node: node.clone(), run: run.id, encoder, stored: 0 }, Instant::now());
        writer.store().await?;
        let (events, received) = mpsc::channel(BACKLOG);
        let task = node.recorders.spawn(writer.write(began, login.terminal.is_some(), received));
        Ok(Some(Recorder { events, task }))
    }

    /// Call it before passing the same on. False if the recording has failed, and the session must end.
    pub async fn record(&self, event: Recorded) -> bool {
        self.events.send((Instant::now(), event)).await.is_ok()
    }

    /// Returns once the recording has failed.
    pub async fn failed(&self) {
        self.events.closed().await;
    }

    /// Returns once all is stored, or says why it is not.
    pub async fn finish(self) -> Result<(), Status> {
        drop(self.events);
        self.task.await.map_err(|error| Status::internal(error.to_string()))?
    }
}

impl Writer {
    async fn write(
        mut self,
        began: Instant,
        has_terminal: bool,
        mut events: mpsc::Receiver<(Instant, Recorded)>,
    ) -> Result<(), Status> {
        let (limit, mut due) = (if has_terminal { MAX_TERMINAL_BYTES } else { MAX_PIPED_BYTES }, None);
        while self.stored < limit {
            let next = match due {
                Some(due) => timeout_at(due, events.recv()).await.ok(),
                None => Some(events.recv().await),
            };
            match &next {
                Some(Some((at, Recorded::Output(stream, data)))) => self.encoder.output(*at - began, *stream, data),
                Some(Some((at, Recorded::Resize(size)))) => self.encoder.resize(*at - began, *size),
                Some(None) => {
                    self.encoder.end(began.elapsed());
                    return self.store().await;
                }
                None => {}
            }
            if *due.get_or_insert(Instant::now() + STORE_WITHIN) <= Instant::now() || self.encoder.len() >= CHUNK_BYTES
            {
                due = None;
                self.store().await?;
            }
        }
        let limit = format_size(limit);
        let consequence = if has_terminal { "the session is ended" } else { "the rest of the output is left out" };
        let notice = format!("the recording has reached its limit of {limit}, so {consequence}");
        if has_terminal {
            // What has passed already must still be kept.
            events.close();
            while let Some((at, event)) = events.recv().await {
                if let Recorded::Output(stream, data) = event {
                    self.encoder.output(at - began, stream, &data);
                }
            }
        }
        self.encoder.marker(began.elapsed(), &notice);
        self.encoder.end(began.elapsed());
        self.store().await?;
        while events.recv().await.is_some() {}
        if has_terminal { Err(Status::resource_exhausted(notice)) } else { Ok(()) }
    }

    async fn store(&mut self) -> Result<(), Status> {
        let (data, node) = (Bytes::from(self.encoder.take()), &self.node);
        let length = data.len() as u64;
        if length > 0 {
            let cause = match chunks::store_recording(&node.blobs, &node.disks, self.run, self.stored, data).await {
                Ok(is_stored) => (!is_stored).then(|| Cause::Full.explanation().to_owned()),
                Err(error) => Some(error.to_string()),
            };
            if let Some(cause) = cause {
                tracing::warn!("the session of run {} is ended, because it cannot be recorded: {cause}", self.run);
                return Err(Status::resource_exhausted(format!(
                    "a policy has this session recorded, and it cannot be: {cause}"
                )));
            }
        }
        self.stored += length;
        Ok(())
    }
}

impl Api {
    /// A session shows more than a job does, such as the files that its user opens. So it is not for every viewer.
    pub(super) async fn send_recording(
        &self,
        caller: &Caller,
        v1::ReadRecordingRequest { run, mut offset }: v1::ReadRecordingRequest,
    ) -> Answer<Streamed<v1::ReadRecordingResponse>> {
        let (node, id) = (self.0.clone(), self.open_run(&run, caller).await?);
        let (record, _) = node.outline(id).await?;
        if record.recorded_by().is_none() {
            let advice = "only sessions under a policy with `record_sessions` are; `leasehand logs` has a job's output";
            return Err(Status::not_found(format!("run {id} was not recorded: {advice}")));
        } else if !caller.rights.started(&record) && caller.rights.role < Role::Admin {
            return Err(refused(caller.rights.denied("is no admin, and may not replay another user's session")));
        }
        let pieces = chunks::list_recording(&node.blobs, id).await?;
        if pieces.is_empty() {
            return Err(Status::not_found(format!("nothing is recorded of run {id}, whose session has not begun")));
        }
        self.stream(|sink| async move {
            for piece in pieces {
                if piece.span.end <= offset {
                    continue;
                }
                let read =
                    if piece.span.start > offset { Err(Cause::Damaged) } else { piece.read(&node.blobs).await? };
                let data = read.map_err(|cause| {
                    let part = if offset == 0 { "the recording" } else { "the rest of the recording" };
                    Status::not_found(format!("{part} of run {id} is gone: {}", cause.explanation()))
                })?;
                sink.send(v1::ReadRecordingResponse { data: data.slice((offset - piece.span.start) as usize..) })
                    .await?;
                offset = piece.span.end;
            }
            Ok(())
        })
    }
}
