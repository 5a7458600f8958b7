//! Pages of the event log, newest first.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use leasehand_client::{Client, Event};
use leasehand_model::syntax::TagPattern;
use serde_json::{Value, json};

use super::seek;
use crate::exit::Failure;
use crate::json;
use crate::query::Query;

const PAGE: usize = 200;
const MAX_DATA_BYTES: usize = 16 << 10;
/// A search for a rare tag then answers with what it has, and says where to go on.
const SEARCH_FOR: Duration = Duration::from_secs(2);

/// The newest events in `after < seq <= through`. The answer has every match in `from < seq <= through`.
pub async fn page(client: &Client, query: &Query) -> Result<Value, Failure> {
    let tag = query.optional::<TagPattern>("tag")?.map(|tag| tag.to_string()).unwrap_or_default();
    let after = query.optional("after")?.unwrap_or(0);
    let probe = |after| {
        let mut events = client.events(after, "", false);
        async move { events.next().await.transpose().map(|event| event.map(|event| event.seq)) }
    };
    let through = match query.optional::<u64>("through")? {
        Some(through) => through,
        None => seek::end(after, probe).await?,
    };
    let (began, mut found, mut from, mut width) = (Instant::now(), Vec::new(), through, PAGE as u64);
    while from > after && found.len() < PAGE && began.elapsed() < SEARCH_FOR {
        let (mut start, mut window) = (from.saturating_sub(width).max(after), VecDeque::new());
        let mut events = client.events(start, &tag, false);
        while let Some(event) = events.next().await.transpose()?.filter(|event| event.seq <= from) {
            window.push_back((event.seq, view(event)));
            if found.len() + window.len() > PAGE
                && let Some((left_out, _)) = window.pop_front()
            {
                start = left_out;
            }
        }
        found.extend(window.into_iter().rev().map(|(_, view)| view));
        from = start;
        width = width.saturating_mul(4);
    }
    Ok(json!({"events": found, "from": from, "through": through}))
}

fn view(mut event: Event) -> Value {
    let cut = event.data.len() > MAX_DATA_BYTES;
    event.data.truncate(event.data.floor_char_boundary(MAX_DATA_BYTES));
    let mut view = json!(json::event(&event));
    // As text, because a browser would round the large numbers in it.
    view["data"] = event.data.into();
    view["cut"] = cut.into();
    view
}
