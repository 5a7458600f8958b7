//! The `Events` service.

use leasehand_model::records::GENERATION_SHIFT;
use leasehand_model::syntax::TagPattern;
use leasehand_model::{Event, Refusal};
use leasehand_proto::Wire;
use leasehand_proto::v1::{self, events_server::Events};
use tonic::{Request, Response, Status};

use super::outlet::Streamed;
use super::{Api, refused};

/// Events in one message, each of which may carry a few KiB of output and 16 KiB of outputs.
const PAGE: usize = 128;

#[tonic::async_trait]
impl Events for Api {
    type ReadEventsStream = Streamed<v1::ReadEventsResponse>;

    async fn read_events(
        &self,
        request: Request<v1::ReadEventsRequest>,
    ) -> Result<Response<Self::ReadEventsStream>, Status> {
        let v1::ReadEventsRequest { after_seq: mut cursor, tag, follow } = request.into_inner();
        let pattern = (!tag.is_empty())
            .then(|| tag.parse::<TagPattern>())
            .transpose()
            .map_err(|error| refused(Refusal::from(error)))?;
        let node = self.0.clone();
        let end = if follow { u64::MAX } else { node.head().await?.event };
        self.stream(|outlet| async move {
            while cursor < end {
                if follow {
                    node.log.wait_past(cursor).await;
                }
                let events = node.events_after(cursor).await?;
                if events.is_empty() {
                    // Everything up to the head is past retention.
                    let through_seq = node.head().await?.event.max(cursor);
                    if node.events_after(cursor).await?.is_empty() {
                        outlet
                            .send(v1::ReadEventsResponse {
                                events: Vec::new(),
                                through_seq,
                                expired: missing(cursor, through_seq + 1),
                            })
                            .await?;
                        cursor = through_seq;
                    }
                }
                for page in events.chunks(PAGE) {
                    let wanted =
                        page.iter().filter(|event| pattern.as_ref().is_none_or(|pattern| pattern.matches(&event.tag)));
                    let events = wanted.map(|event| Event::clone(event).with_data().to_wire()).collect();
                    let expired = missing(cursor, page[0].seq);
                    cursor = page[page.len() - 1].seq;
                    outlet.send(v1::ReadEventsResponse { events, through_seq: cursor, expired }).await?;
                }
            }
            Ok(())
        })
    }
}

/// How many events lay between two numbers. A restore makes the numbers jump, and that loses none.
fn missing(previous: u64, next: u64) -> u64 {
    next - 1 - previous.max(next >> GENERATION_SHIFT << GENERATION_SHIFT).min(next - 1)
}
