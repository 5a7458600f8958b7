//! What waits for the user's approval, and their word on it.

use leasehand_client::Client;
use serde_json::{Value, json};

use crate::commands::approval::{Depth, Dossier};
use crate::exit::{Failure, Kind};
use crate::json;
use crate::query::Query;

/// The runs that the inbox lists.
const MAX_LISTED: usize = 1_000;
/// The largest script or standard input that is shown.
const MAX_TEXT_BYTES: u64 = 1 << 20;

pub async fn inbox(client: &Client) -> Result<Value, Failure> {
    let runs = client.approvals().await?;
    Ok(json!({"runs": Value::from_iter(runs.iter().take(MAX_LISTED).map(json::run)), "count": runs.len()}))
}

pub async fn review(client: &Client, query: &Query) -> Result<Value, Failure> {
    let review = client.review(query.text("run")).await?;
    Dossier::read(client, &review, Depth { files: &[], max_size: MAX_TEXT_BYTES }).await?.for_page()
}

/// Approves the requests whose digests the page has shown, and none that the run has made since.
pub async fn approve(client: &Client, run: &str, query: &Query) -> Result<Value, Failure> {
    let (mut review, seen) = (client.review(run).await?, Vec::from_iter(query.text("digests").split(',')));
    review.approvals.retain(|approval| seen.contains(&approval.digest.as_str()));
    if review.approvals.is_empty() {
        return Err(Failure::new(
            Kind::Conflict,
            "the run now asks for something else than you were shown; read it again",
        ));
    }
    Ok(json!({"run": client.approve(&review).await?.id}))
}
