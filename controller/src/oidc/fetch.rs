//! Gets an issuer's keys, from no server but those that its admin named.

use std::time::Duration;

use leasehand_model::Issuer;
use reqwest::{Client, Url};
use serde_json::Value;

use super::keys::KeySet;
use crate::outbound::{Route, with_causes};

/// A login may wait for one fetch to end and then for its own, within the life of a connection without a certificate.
const FETCH_WITHIN: Duration = Duration::from_secs(5);
const MAX_ANSWER_BYTES: usize = 512 << 10;

pub async fn keys(issuer: &Issuer) -> Result<KeySet, String> {
    if !issuer.jwks.is_empty() {
        return KeySet::parse(issuer.jwks.as_bytes());
    }
    let fetch = async {
        let first = if issuer.jwks_url.is_empty() { &issuer.url } else { &issuer.jwks_url };
        let route = route(issuer, first.to_ascii_lowercase().starts_with("https"));
        let client = tokio::task::spawn_blocking(move || route.client()).await.map_err(|error| error.to_string())??;
        let url = if issuer.jwks_url.is_empty() { discover(&client, issuer).await? } else { parse(&issuer.jwks_url)? };
        KeySet::parse(&get(&client, &url).await?).map_err(|problem| format!("{url}: {problem}"))
    };
    let late = |_| Err(format!("the provider did not answer within {FETCH_WITHIN:?}"));
    tokio::time::timeout(FETCH_WITHIN, fetch).await.unwrap_or_else(late)
}

pub fn route(issuer: &Issuer, is_https: bool) -> Route {
    Route::new(&issuer.ca, &issuer.proxy, is_https)
}

/// A provider must not be able to send a controller to any address that it likes, so its keys must be on its own server.
async fn discover(client: &Client, issuer: &Issuer) -> Result<Url, String> {
    let url = parse(&format!("{}/.well-known/openid-configuration", issuer.url.trim_end_matches('/')))?;
    let document = serde_json::from_slice::<Value>(&get(client, &url).await?);
    let document = document.map_err(|error| format!("{url} is not JSON: {error}"))?;
    if document["issuer"] != issuer.url {
        let theirs = document["issuer"].to_string();
        return Err(format!("the provider calls itself {theirs:.200}, and the issuer's `url` must be exactly that"));
    }
    let keys = parse(document["jwks_uri"].as_str().ok_or_else(|| format!("{url} has no `jwks_uri`"))?)?;
    if keys.origin() != url.origin() {
        return Err(format!(
            "they are on another server, at {:.200}; an admin can give that as `jwks_url`",
            keys.as_str()
        ));
    }
    Ok(keys)
}

fn parse(url: &str) -> Result<Url, String> {
    Url::parse(url).map_err(|error| format!("{:?} is not a URL: {error}", format!("{url:.200}")))
}

async fn get(client: &Client, url: &Url) -> Result<Vec<u8>, String> {
    let failed = |error: reqwest::Error| format!("{url}: {}", with_causes(&error.without_url()));
    let (mut response, mut body) = (client.get(url.clone()).send().await.map_err(failed)?, Vec::new());
    match response.status() {
        status if status.is_redirection() => return Err(format!("{url}: {status}, and no redirect is followed")),
        status if !status.is_success() => return Err(format!("{url}: {status}")),
        _ => {}
    }
    while let Some(chunk) = response.chunk().await.map_err(failed)? {
        body.extend_from_slice(&chunk);
        if body.len() > MAX_ANSWER_BYTES {
            return Err(format!("{url}: the answer is larger than the limit of {MAX_ANSWER_BYTES} bytes"));
        }
    }
    Ok(body)
}
