//! The audit trail: its latest entries in brief, and one in full.

use leasehand_client::Client;
use leasehand_model::syntax::parse_duration;
use serde_json::{Value, json};

use crate::commands::audit::{self, Entry};
use crate::exit::{Failure, Kind};
use crate::json;
use crate::query::Query;

const PAGE: u32 = 1_000;
const BRIEF_BYTES: usize = 400;

pub async fn page(client: &Client, query: &Query) -> Result<Value, Failure> {
    let since = json::given(query.text("since")).map(parse_duration).transpose()?;
    let (entries, has_earlier) =
        audit::search(client, query.optional("user")?, !query.text("denied").is_empty(), since, PAGE).await?;
    let brief = |entry: &Entry| {
        let [place, detail] =
            [&entry.r#where, &entry.detail].map(|text| &text[..text.floor_char_boundary(BRIEF_BYTES)]);
        json!({
            "seq": entry.seq, "time": entry.time, "who": entry.who(), "action": entry.action, "where": place,
            "detail": detail, "denied": entry.denied,
        })
    };
    Ok(json!({"entries": Value::from_iter(entries.iter().rev().map(brief)), "has_earlier": has_earlier}))
}

pub async fn entry(client: &Client, query: &Query) -> Result<Value, Failure> {
    let seq: u64 = query.required("seq")?;
    let event = client.audit(seq.saturating_sub(1), false).next().await.transpose()?.filter(|event| event.seq == seq);
    let event =
        event.ok_or_else(|| Failure::new(Kind::NotFound, format_args!("the audit trail has no entry {seq}")))?;
    let (run, entry) = (event.run_id(), Entry::from(event));
    let mut view = json!(entry);
    // As text, because a browser would round the large numbers in them.
    for part in ["data", "definition"] {
        if !view[part].is_null() {
            view[part] = format!("{:#}", view[part]).into();
        }
    }
    (view["who"], view["run"]) = (entry.who().into(), json!(run));
    Ok(view)
}
