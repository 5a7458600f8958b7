//! The `Events` service.

use leasehand_model::records::GENERATION_SHIFT;
use leasehand_model::syntax::TagPattern;
use leasehand_model::{Event, Refusal, Role, Timestamp};
use leasehand_proto::Wire;
use leasehand_proto::v1::{self, events_server::Events};
use prost::Message;
use tonic::{Request, Response, Status};

use super::auth::Caller;
use super::response_sink::{PAGE_BYTES, ResponseSink, Streamed};
use super::{Answer, Api, refused};
use crate::archive::EventFilter;
use crate::node::Node;

#[tonic::async_trait]
impl Events for Api {
    type ReadEventsStream = Streamed<v1::ReadEventsResponse>;

    async fn emit(&self, request: Request<v1::EmitRequest>) -> Answer<v1::EmitResponse> {
        let caller = Caller::of(&request)?;
        caller.rights.check_tag(request.get_ref().tag.trim()).map_err(refused)?;
        self.emit_from(caller.source(), request.into_inner()).await.map(Response::new)
    }

    async fn read_events(&self, request: Request<v1::ReadEventsRequest>) -> Answer<Self::ReadEventsStream> {
        let caller = Caller::of(&request)?;
        let v1::ReadEventsRequest { after_seq: mut cursor, tag, follow, audit, since_ms } = request.get_ref().clone();
        let filter = EventFilter { run: None, audited: audit, since: (since_ms != 0).then_some(Timestamp(since_ms)) };
        if audit && caller.rights.role < Role::Admin {
            return Err(refused(caller.rights.denied("is no admin, and may not read the audit trail")));
        }
        let mut authoriser = self.authoriser(&caller);
        let pattern = (!tag.is_empty())
            .then(|| tag.parse::<TagPattern>())
            .transpose()
            .map_err(|error| refused(Refusal::from(error)))?;
        let node = self.0.clone();
        let end = if follow { u64::MAX } else { node.head().await?.event };
        self.resumable_stream(request, |_, sink| async move {
            while cursor < end {
                if follow {
                    node.log.wait_past(cursor).await;
                }
                let events = node.seek_events(&mut cursor, filter).await?;
                if audit {
                    let next = match events.first() {
                        Some(first) => first.seq,
                        None => node.head().await?.event + 1,
                    };
                    send_expired_entries(&node, &mut cursor, next, filter, pattern.as_ref(), &sink).await?;
                }
                if events.is_empty() {
                    // Everything up to the head is past retention.
                    let through_seq = node.head().await?.event.max(cursor);
                    if node.events_after(cursor).await?.is_empty() {
                        sink.send(v1::ReadEventsResponse {
                            events: Vec::new(),
                            through_seq,
                            expired: missing(cursor, through_seq + 1),
                        })
                        .await?;
                        cursor = through_seq;
                    }
                }
                let mut rest = events.iter().peekable();
                while let Some(first) = rest.peek() {
                    let (expired, mut events, mut bytes) = (missing(cursor, first.seq), Vec::new(), 0);
                    while let Some(event) = rest.next_if(|_| bytes < PAGE_BYTES) {
                        cursor = event.seq;
                        let tagged = pattern.as_ref().is_none_or(|pattern| pattern.matches(&event.tag));
                        if tagged && filter.matches(event) && authoriser.may_read_event(event).await? {
                            let event = to_wire(event, audit);
                            bytes += event.encoded_len();
                            events.push(event);
                        }
                    }
                    sink.send(v1::ReadEventsResponse { events, through_seq: cursor, expired }).await?;
                }
            }
            Ok(())
        })
    }
}

/// Sends the entries of the audit trail between `cursor` and `next`, where the log has expired, and moves `cursor` past them.
async fn send_expired_entries(
    node: &Node,
    cursor: &mut u64,
    next: u64,
    filter: EventFilter,
    pattern: Option<&TagPattern>,
    sink: &ResponseSink<v1::ReadEventsResponse>,
) -> Result<(), Status> {
    while *cursor + 1 < next {
        let entries = node.archive.expired_audit_entries(*cursor + 1..next, filter.since).await?;
        if entries.is_empty() {
            break;
        }
        let mut rest = entries.iter().peekable();
        while rest.peek().is_some() {
            let (mut page, mut bytes) = (v1::ReadEventsResponse::default(), 0);
            while let Some(entry) = rest.next_if(|_| bytes < PAGE_BYTES) {
                page.expired += missing(std::mem::replace(cursor, entry.seq), entry.seq);
                if filter.matches(entry) && pattern.is_none_or(|pattern| pattern.matches(&entry.tag)) {
                    bytes += page.events.push_mut(to_wire(entry, true)).encoded_len();
                }
            }
            sink.send(v1::ReadEventsResponse { through_seq: *cursor, ..page }).await?;
        }
    }
    Ok(())
}

fn to_wire(event: &Event, with_audit_details: bool) -> v1::Event {
    let mut sent = event.clone().with_data();
    if with_audit_details {
        sent.audit = event.audit.clone();
    }
    sent.to_wire()
}

/// How many events lay between two numbers. A restore makes the numbers jump, and that loses none.
fn missing(previous: u64, next: u64) -> u64 {
    next - 1 - previous.max(next >> GENERATION_SHIFT << GENERATION_SHIFT).min(next - 1)
}
