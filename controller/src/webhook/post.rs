//! Answers one request: who sent it, what its tag is, and what became of its event.

use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::header::{self, HeaderMap, HeaderValue};
use http::request::Parts;
use http::{Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::body::Incoming;
use leasehand_model::limits::MAX_EVENT_BYTES;
use leasehand_model::request::Emission;
use leasehand_model::syntax::format_size;
use leasehand_model::template::Context;
use leasehand_proto::v1;
use leasehand_transport::fingerprint;
use serde_json::{Value, json};
use tokio::time::timeout;
use tonic::Code;

use crate::api;
use crate::node::Node;

const BODY_WITHIN: Duration = Duration::from_secs(10);
/// How long the rest of a refused body is read and discarded. Closing a socket with unread bytes resets the connection,
/// and the sender could lose the response.
const DISCARD_FOR: Duration = Duration::from_secs(1);

/// Authenticates a post, and turns its body into an event. It answers with success only once the event is committed.
pub struct PostHandler {
    /// The hash of the token. Hashes have one length, so a constant-time comparison of them does not leak the token's
    /// length either.
    token_hash: String,
    template: String,
}

struct Rejection(StatusCode, String);

impl PostHandler {
    pub fn new(token: &str, template: String) -> PostHandler {
        PostHandler { token_hash: fingerprint(token.as_bytes()), template }
    }

    pub async fn answer(&self, node: &Arc<Node>, request: Request<Incoming>) -> Response<Full<Bytes>> {
        let (head, mut body) = request.into_parts();
        let Rejection(status, message) = match self.accept(node, &head, &mut body).await {
            Ok(accepted) => return respond(StatusCode::OK, &accepted),
            Err(rejection) => rejection,
        };
        // Most senders discard the response, so a refusal is logged here too. Unauthenticated posts are not, or anyone
        // could fill the log.
        if status != StatusCode::UNAUTHORIZED {
            tracing::warn!("a post to the webhook is refused with {status}: {message:?}");
        }
        _ = timeout(DISCARD_FOR, async { while let Some(Ok(_)) = body.frame().await {} }).await;
        let mut response = respond(status, &json!({"error": message}));
        let advice = match status {
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Basic realm=\"leasehand\", Bearer")),
            StatusCode::METHOD_NOT_ALLOWED => Some((header::ALLOW, "POST")),
            StatusCode::SERVICE_UNAVAILABLE => Some((header::RETRY_AFTER, "5")),
            _ => None,
        };
        for (name, value) in advice.into_iter().chain([(header::CONNECTION, "close")]) {
            response.headers_mut().insert(name, HeaderValue::from_static(value));
        }
        response
    }

    async fn accept(&self, node: &Arc<Node>, head: &Parts, body: &mut Incoming) -> Result<Value, Rejection> {
        let shown = fingerprint(&shown_token(&head.headers).unwrap_or_default());
        if verify_slices_are_equal(shown.as_bytes(), self.token_hash.as_bytes()).is_err() {
            node.meters.count_denial("webhook");
            let remedy = "send the webhook's token as a bearer token, or as the password of basic authentication";
            return Err(reject(StatusCode::UNAUTHORIZED, remedy));
        }
        if head.method != Method::POST {
            return Err(reject(StatusCode::METHOD_NOT_ALLOWED, "send the event with POST"));
        }
        if head.headers.get(header::CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") {
            return Err(reject(StatusCode::UNSUPPORTED_MEDIA_TYPE, "send the body uncompressed"));
        }
        let key = head.headers.get("idempotency-key").map(HeaderValue::to_str).transpose();
        let key = key.map_err(|_| reject(StatusCode::BAD_REQUEST, "the Idempotency-Key must be ASCII"))?;
        let data = read_text(body).await?;
        let tag = self.tag(head.uri.path(), &data)?;
        let request = v1::EmitRequest { tag: tag.clone(), data, key: key.unwrap_or("").into(), ..Default::default() };
        let v1::EmitResponse { seq, existing } = api::emit_webhook(node, request).await.map_err(|status| {
            let code = match status.code() {
                Code::InvalidArgument => StatusCode::BAD_REQUEST,
                Code::AlreadyExists => StatusCode::CONFLICT,
                _ => StatusCode::SERVICE_UNAVAILABLE,
            };
            reject(code, status.message())
        })?;
        Ok(json!({"seq": seq, "tag": tag, "existing": existing}))
    }

    /// The template is expanded once, so what the body puts in the tag stays text.
    fn tag(&self, path: &str, data: &str) -> Result<String, Rejection> {
        let body = serde_json::from_str(data.trim_start_matches('\u{feff}'))
            .map_err(|error| reject(StatusCode::BAD_REQUEST, format_args!("the body is not JSON: {error}")))?;
        let unusable =
            |why: String| reject(StatusCode::UNPROCESSABLE_ENTITY, format_args!("no tag can be made: {why}"));
        let context = Context::default().with("body", &body).with("path", &path.trim_matches('/').into());
        let tag = context.render(&self.template).map_err(|error| unusable(error.to_string()))?;
        Ok(Emission { tag, ..Default::default() }.event().map_err(|refusal| unusable(refusal.message))?.tag)
    }
}

fn shown_token(headers: &HeaderMap) -> Option<Vec<u8>> {
    let (scheme, value) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    match scheme.to_ascii_lowercase().as_str() {
        "bearer" => Some(value.trim().into()),
        "basic" => Some(BASE64_STANDARD.decode(value.trim()).ok()?.splitn(2, |byte| *byte == b':').nth(1)?.into()),
        _ => None,
    }
}

async fn read_text(body: &mut Incoming) -> Result<String, Rejection> {
    let bytes = match timeout(BODY_WITHIN, Limited::new(body, MAX_EVENT_BYTES).collect()).await {
        Ok(Ok(collected)) => collected.to_bytes(),
        Ok(Err(error)) if error.is::<LengthLimitError>() => {
            let limit = format_size(MAX_EVENT_BYTES as u64);
            return Err(reject(StatusCode::PAYLOAD_TOO_LARGE, format_args!("the body is over the limit of {limit}")));
        }
        Ok(Err(error)) => return Err(reject(StatusCode::BAD_REQUEST, format_args!("the body broke off: {error}"))),
        Err(_) => return Err(reject(StatusCode::REQUEST_TIMEOUT, format_args!("the body took over {BODY_WITHIN:?}"))),
    };
    String::from_utf8(bytes.into()).map_err(|_| reject(StatusCode::BAD_REQUEST, "the body is not UTF-8"))
}

fn reject(status: StatusCode, message: impl ToString) -> Rejection {
    Rejection(status, message.to_string())
}

fn respond(status: StatusCode, body: &Value) -> Response<Full<Bytes>> {
    let mut response = Response::new(Full::from(format!("{body}\n")));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}
