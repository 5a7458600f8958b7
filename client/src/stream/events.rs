//! Reads the cluster's log of events.

use std::{fmt, vec};

use futures::FutureExt;
use futures::future::BoxFuture;
use leasehand_proto::v1;
use tonic::transport::Channel;

use super::{Cursor, Opened, ResumableStream};
use crate::error::decode;
use crate::{Client, Event, Result, Timestamp, stubs};

/// The log's events in order, each once. [`Client::events`] makes one.
#[must_use]
pub struct EventReader {
    pages: ResumableStream<EventCursor>,
    page: vec::IntoIter<Event>,
}

#[derive(Debug)]
struct EventCursor {
    rest: v1::ReadEventsRequest,
    expired: u64,
}

impl Client {
    /// Reads the events after `after_seq`: to the end of the log, or with `follow`, for ever.
    ///
    /// `tag` picks events, with `*` for one segment and `**` for any number; if it is empty, all are read.
    pub fn events(&self, after_seq: u64, tag: &str, follow: bool) -> EventReader {
        self.read_events(v1::ReadEventsRequest { after_seq, tag: tag.into(), follow, ..Default::default() })
    }

    /// The same for the audit trail: the events in which somebody did something, or was denied. It is for admins.
    ///
    /// Each has its [`audit`](Event::audit) details. The trail has a retention of its own, so it can begin before the log does.
    pub fn audit(&self, after_seq: u64, follow: bool) -> EventReader {
        self.read_events(v1::ReadEventsRequest { after_seq, follow, audit: true, ..Default::default() })
    }

    fn read_events(&self, rest: v1::ReadEventsRequest) -> EventReader {
        let cursor = EventCursor { rest, expired: 0 };
        EventReader { pages: ResumableStream::new(self, cursor), page: vec::IntoIter::default() }
    }
}

impl EventReader {
    /// Leaves out the events from before this time. The controller does not read those that are archived.
    pub fn since(mut self, time: Timestamp) -> EventReader {
        self.pages.cursor.rest.since_ms = time.0;
        self
    }

    /// The next event, or `None` at the end or after an error. This is cancel-safe.
    pub async fn next(&mut self) -> Option<Result<Event>> {
        loop {
            if let Some(event) = self.page.next() {
                return Some(Ok(event));
            }
            match self.pages.next(EventCursor::advance).await? {
                Ok(page) => self.page = page.into_iter(),
                Err(error) => return Some(Err(error)),
            }
        }
    }

    /// How many events, of any tag, have been passed over so far because they were past retention and gone.
    pub fn expired(&self) -> u64 {
        self.pages.cursor.expired
    }
}

impl EventCursor {
    fn advance(&mut self, page: v1::ReadEventsResponse) -> Result<Vec<Event>> {
        let last = page.events.last().map_or(0, |event| event.seq);
        self.rest.after_seq = self.rest.after_seq.max(page.through_seq).max(last);
        self.expired = self.expired.saturating_add(page.expired);
        let mut events: Vec<Event> = decode(page.events)?;
        // A controller of the first release sends them all.
        events.retain(|event| self.rest.since_ms == 0 || event.time.0 >= self.rest.since_ms);
        Ok(events)
    }
}

impl Cursor for EventCursor {
    type Request = v1::ReadEventsRequest;
    type Message = v1::ReadEventsResponse;

    fn request(&self) -> v1::ReadEventsRequest {
        self.rest.clone()
    }

    fn open(channel: Channel, request: v1::ReadEventsRequest) -> BoxFuture<'static, Opened<v1::ReadEventsResponse>> {
        async move { stubs::events(channel).read_events(request).await }.boxed()
    }

    fn may_end(&self) -> bool {
        !self.rest.follow
    }
}

impl fmt::Debug for EventReader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("EventReader").field(&self.pages.cursor).finish()
    }
}
