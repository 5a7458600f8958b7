//! Lets viewers with the same rights share the listings that every open page keeps asking for.
//!
//! Fifty pages that each listed a large fleet for themselves would keep the leader busy. An answer is shared only after the
//! cluster has confirmed, for that very request, that the viewer's login is good and which limits it has.

use std::sync::Arc;
use std::time::Duration;

use hyper::body::Bytes;
use leasehand_model::rights::Rights;

use super::sessions::Session;
use crate::commands::ui::memo::{Kept, Memo};
use crate::commands::ui::reply::encode;
use crate::exit::Failure;
use crate::oidc::hashed;
use crate::query::Query;

/// An answer is used for so many times as long as it took to make, and at least for [`KEPT_AT_LEAST`].
const KEPT_FOR_READS: u32 = 10;
const KEPT_AT_LEAST: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct SharedReads(Memo<Key, Answer>);

pub struct Answer {
    pub json: Bytes,
    /// Changes with the JSON.
    pub tag: String,
}

#[derive(PartialEq, Eq, Hash)]
struct Key {
    /// The read's name, and its parameters.
    address: String,
    audience: Audience,
}

/// Those who would get the same answer.
#[derive(PartialEq, Eq, Hash)]
enum Audience {
    /// The users with this `hosts` and `own_runs`.
    OfHosts(String, bool),
    Unlimited,
    /// Whoever may read the run. With whether that has ended, so that its last state is never older than its end.
    OfRun(bool),
}

impl SharedReads {
    /// None for a read that this viewer makes alone.
    pub async fn get(
        &self,
        session: &Session,
        name: &str,
        address: &str,
        query: &Query,
    ) -> Result<Option<Arc<Answer>>, Failure> {
        let audience = match name {
            "hosts" | "host-names" => {
                let spec = session.identity().await?.user.spec;
                Audience::OfHosts(spec.hosts, spec.own_runs)
            }
            "status" | "runs" | "locks" | "schedules" | "rules" | "runbooks" | "notifiers" => {
                if Rights::of(&session.identity().await?.user).is_limited() {
                    return Ok(None);
                }
                Audience::Unlimited
            }
            // `last` and a prefix mean another run to each viewer.
            "grid" => match session.api.client.run(query.text("run")).await? {
                run if run.id.to_string() == query.text("run") => Audience::OfRun(run.state.is_final()),
                _ => return Ok(None),
            },
            _ => return Ok(None),
        };
        let make = async {
            let json = encode(&session.api.read(name, query).await?);
            Ok(Answer { tag: format!("\"{}\"", hashed(&json)), json })
        };
        let is_good = |kept: &Kept<Answer>| kept.age() < KEPT_AT_LEAST || kept.is_within(KEPT_FOR_READS);
        self.0.get(Key { address: address.to_owned(), audience }, is_good, make).await.map(Some)
    }
}
