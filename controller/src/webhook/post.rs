//! Answers one request: who sent it, what its tag is, and what became of its event.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{self, HeaderMap, HeaderValue};
use http::request::Parts;
use http::{Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use leasehand_model::limits::MAX_EVENT_BYTES;
use leasehand_model::request::Emission;
use leasehand_model::syntax::format_size;
use leasehand_model::template::Context;
use leasehand_proto::v1;
use leasehand_transport::fingerprint;
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tonic::Code;

use super::secret::{Proof, Secret};
use crate::api;
use crate::node::Node;
use crate::pki::Pass;

const BODY_WITHIN: Duration = Duration::from_secs(10);
/// How long the rest of a refused body is read and discarded. Closing a socket with unread bytes resets the connection,
/// and the sender could lose the response.
const DISCARD_FOR: Duration = Duration::from_secs(1);
/// A signature can be checked only once its whole body is here, so anybody can make us hold a body. This bounds the sum
/// of those that are still arriving.
const MAX_UNCHECKED_BYTES: usize = 64 << 20;
const EVENT_TYPE_HEADERS: [&str; 2] = ["X-GitHub-Event", "X-Gitlab-Event"];

/// Authenticates a post, and turns its body into an event. It answers with success only once the event is committed.
pub struct PostHandler {
    secret: Secret,
    template: Option<String>,
    /// What is left of [`MAX_UNCHECKED_BYTES`].
    unchecked: Semaphore,
}

struct Rejection(StatusCode, String);

impl PostHandler {
    pub fn new(secret: &str, template: Option<String>) -> PostHandler {
        PostHandler { secret: Secret::new(secret), template, unchecked: Semaphore::new(MAX_UNCHECKED_BYTES) }
    }

    /// Grants the connection's `pass` as soon as the sender has proved that it knows the secret.
    pub async fn answer(&self, node: &Arc<Node>, pass: &Pass, request: Request<Incoming>) -> Response<Full<Bytes>> {
        let (head, mut body) = request.into_parts();
        let Rejection(status, message) = match self.accept(node, pass, &head, &mut body).await {
            Ok(accepted) => return respond(StatusCode::OK, &accepted),
            Err(rejection) => rejection,
        };
        // Most senders discard the response, so a refusal is logged here too. A stranger's is not, or anyone could fill
        // the log.
        if status == StatusCode::UNAUTHORIZED {
            node.meters.count_denial("webhook");
        } else if pass.is_granted() {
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

    async fn accept(
        &self,
        node: &Arc<Node>,
        pass: &Pass,
        head: &Parts,
        body: &mut Incoming,
    ) -> Result<Value, Rejection> {
        let (proof, bytes) = self.receive(pass, head, body).await?;
        let data = super::body::decode(&head.headers, bytes).map_err(|why| reject(StatusCode::BAD_REQUEST, why))?;
        let tag = self.tag(head, &proof, &data.parsed)?;
        let key = idempotency_key(&head.headers, &proof, &tag, &data.text)?;
        let request = v1::EmitRequest { tag: tag.clone(), data: data.text, key, ..Default::default() };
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

    /// Returns the body, if the sender knows the secret.
    async fn receive(&self, pass: &Pass, head: &Parts, body: &mut Incoming) -> Result<(Proof, Vec<u8>), Rejection> {
        let proof = self.secret.proof(&head.headers).ok_or_else(|| {
            let remedy = "send the webhook's token as a bearer token, as the password of basic authentication or in \
                          X-Gitlab-Token, or sign the body with it in X-Hub-Signature-256";
            reject(StatusCode::UNAUTHORIZED, remedy)
        })?;
        if !matches!(proof, Proof::Signature(_)) {
            pass.grant();
        }
        if head.method != Method::POST {
            return Err(reject(StatusCode::METHOD_NOT_ALLOWED, "send the event with POST"));
        }
        if head.headers.get(header::CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") {
            return Err(reject(StatusCode::UNSUPPORTED_MEDIA_TYPE, "send the body uncompressed"));
        }
        let Proof::Signature(signature) = &proof else { return Ok((proof, read(body, None).await?)) };
        let bytes = read(body, Some(&self.unchecked)).await?;
        if !self.secret.signed(&bytes, signature) {
            let why =
                "X-Hub-Signature-256 is not the signature of this body; is the sender's secret the webhook's token?";
            return Err(reject(StatusCode::UNAUTHORIZED, why));
        }
        pass.grant();
        Ok((proof, bytes))
    }

    /// The template is expanded once, so what the post puts in the tag stays text.
    fn tag(&self, head: &Parts, proof: &Proof, body: &Value) -> Result<String, Rejection> {
        let unusable =
            |why: String| reject(StatusCode::UNPROCESSABLE_ENTITY, format_args!("no tag can be made: {why}"));
        let path = head.uri.path().trim_matches('/');
        let event_type = EVENT_TYPE_HEADERS.iter().find_map(|name| head.headers.get(*name));
        // GitLab's types have spaces, as in `Push Hook`, and a rule's pattern can have none.
        let event_type = String::from_utf8_lossy(event_type.map_or(&[], HeaderValue::as_bytes)).replace(' ', "_");
        let tag = match &self.template {
            Some(template) => {
                let context = Context::default().with("body", body).with("path", &path.into());
                let context = context.with("event_type", &event_type.into());
                context.render(template).map_err(|error| unusable(error.to_string()))?
            }
            None => {
                // Rules rely on `webhook/PATH` for a post with an Authorization header, whatever else it carries.
                let last = if *proof == Proof::Authorization { "" } else { &event_type };
                ["webhook", path, last].into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("/")
            }
        };
        Ok(Emission { tag, ..Default::default() }.event().map_err(|refusal| unusable(refusal.message))?.tag)
    }
}

/// The post's own key. GitHub sends none, but a redelivery has the id of the first delivery. Hooks with different paths
/// may be sent one id, so the key covers the event too.
fn idempotency_key(headers: &HeaderMap, proof: &Proof, tag: &str, data: &str) -> Result<String, Rejection> {
    if let Some(key) = headers.get("idempotency-key") {
        let refuse = |_| reject(StatusCode::BAD_REQUEST, "the Idempotency-Key must be ASCII");
        return key.to_str().map(str::to_owned).map_err(refuse);
    }
    let delivery = headers.get("x-github-delivery").filter(|_| matches!(proof, Proof::Signature(_)));
    let key = |id: &HeaderValue| fingerprint(&[id.as_bytes(), tag.as_bytes(), data.as_bytes()].join(&b'\n'));
    Ok(delivery.map(key).unwrap_or_default())
}

/// Reads a whole body. Each byte takes a permit of `budget` meanwhile, if there is one.
async fn read(body: &mut Incoming, budget: Option<&Semaphore>) -> Result<Vec<u8>, Rejection> {
    let collect = async {
        let (mut bytes, mut held) = (Vec::new(), budget.and_then(|budget| budget.try_acquire_many(0).ok()));
        while let Some(frame) = body.frame().await {
            let broke_off = |error| reject(StatusCode::BAD_REQUEST, format!("the body broke off: {error}"));
            let piece = frame.map_err(broke_off)?.into_data().unwrap_or_default();
            if bytes.len() + piece.len() > MAX_EVENT_BYTES {
                let limit = format_size(MAX_EVENT_BYTES as u64);
                return Err(reject(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is over the limit of {limit}")));
            }
            if let Some((budget, held)) = budget.zip(held.as_mut()) {
                let busy = |_| reject(StatusCode::SERVICE_UNAVAILABLE, "too many signed bodies are arriving at once");
                held.merge(budget.try_acquire_many(piece.len() as u32).map_err(busy)?);
            }
            bytes.extend_from_slice(&piece);
        }
        Ok(bytes)
    };
    let too_slow = |_| reject(StatusCode::REQUEST_TIMEOUT, format!("the body took over {BODY_WITHIN:?}"));
    timeout(BODY_WITHIN, collect).await.map_err(too_slow)?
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
