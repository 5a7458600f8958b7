//! Posts a message, and judges the answer.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use leasehand_model::Notifier;
use leasehand_model::notify::SendError;
use reqwest::header::RETRY_AFTER;
use reqwest::{Client, Response, Url};

use crate::outbound::{Route, with_causes};

/// What is read of an answer that is an error, and for how long. The body of any other is not read.
const ANSWER_BYTES: usize = 4 << 10;
const ANSWER_WITHIN: Duration = Duration::from_secs(2);
const MAX_CLIENTS: usize = 512;
/// The statuses with which a receiver, or a firewall before it, may refuse one message for what is in it.
const REJECTIONS: [u16; 7] = [400, 403, 406, 413, 415, 422, 451];

pub struct Post {
    pub url: Url,
    pub headers: Vec<(&'static str, String)>,
    pub body: String,
}

/// Making a client reads the system's certificates, so notifiers that connect in the same way share one.
#[derive(Default)]
pub struct Clients(Mutex<HashMap<Route, Client>>);

/// `what` names the URL in the error, which does not quote it.
pub fn parse_url(what: &str, text: &str) -> Result<Url, SendError> {
    match Url::parse(text) {
        Ok(url) if ["http", "https"].contains(&url.scheme()) => Ok(url),
        Ok(_) => Err(SendError::failed(format!("{what} is not an HTTP URL"))),
        Err(error) => Err(SendError::failed(format!("{what} is not a URL: {error}"))),
    }
}

/// Refuses a `ca` or a `proxy` that cannot be used.
pub fn check(notifier: &Notifier) -> Result<(), SendError> {
    Route::new(&notifier.ca, &notifier.proxy, false).client().map(drop).map_err(SendError::failed)
}

impl Post {
    pub fn json(url: Url, body: String) -> Post {
        Post { url, headers: vec![("content-type", "application/json".into())], body }
    }
}

impl Clients {
    pub async fn post(&self, notifier: &Notifier, Post { url, headers, body }: Post) -> Result<String, SendError> {
        let client = self.client(Route::new(&notifier.ca, &notifier.proxy, url.scheme() == "https")).await?;
        let request = headers.into_iter().fold(client.post(url), |request, (name, value)| request.header(name, value));
        let sent = request.body(body).send().await;
        let response = sent.map_err(|error| SendError::failed(with_causes(&error.without_url())))?;
        let status = response.status();
        if status.is_success() {
            return Ok(status.to_string());
        }
        if status.is_redirection() {
            return Err(SendError::failed(format!("{status}; no redirect is followed, so give the final URL")));
        }
        let retry_after = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok());
        let retry_after = retry_after.and_then(|value| parse_retry_after(value, SystemTime::now()));
        let detail = match start_of_body(response).await.trim() {
            "" => status.to_string(),
            text => format!("{status}: {text}"),
        };
        Err(match (status.as_u16(), retry_after) {
            (code, None) if REJECTIONS.contains(&code) => SendError::Rejected(detail),
            (500, None) => SendError::Crashed(detail),
            _ => SendError::Failed { detail, retry_after },
        })
    }

    async fn client(&self, route: Route) -> Result<Client, SendError> {
        if let Some(client) = self.lock().get(&route) {
            return Ok(client.clone());
        }
        let own = route.clone();
        let client = tokio::task::spawn_blocking(move || own.client()).await.map_err(SendError::failed)?;
        let client = client.map_err(SendError::failed)?;
        let mut clients = self.lock();
        if clients.len() >= MAX_CLIENTS {
            clients.clear();
        }
        Ok(clients.entry(route).or_insert(client).clone())
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<Route, Client>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// It is either seconds or a date.
fn parse_retry_after(value: &str, now: SystemTime) -> Option<Duration> {
    let seconds = value.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.or_else(|| Some(httpdate::parse_http_date(value.trim()).ok()?.duration_since(now).unwrap_or_default()))
}

async fn start_of_body(mut response: Response) -> String {
    let mut body = Vec::new();
    let read = async {
        while body.len() < ANSWER_BYTES
            && let Ok(Some(chunk)) = response.chunk().await
        {
            body.extend_from_slice(&chunk);
        }
    };
    _ = tokio::time::timeout(ANSWER_WITHIN, read).await;
    body.truncate(ANSWER_BYTES);
    String::from_utf8_lossy(&body).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let parse = |value| parse_retry_after(value, SystemTime::UNIX_EPOCH).map(|pause| pause.as_secs());
        assert_eq!([" 7", "Thu, 01 Jan 1970 00:02:00 GMT"].map(parse), [Some(7), Some(120)]);
        assert_eq!(["-1", "NaN", "soon"].map(parse), [None; 3]);
    }
}
