//! Gets an ID token from an OpenID Connect provider, for `login` and for the shared dashboard.
//!
//! Nothing here judges the token. The cluster does, and records what it refuses.

use std::path::PathBuf;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use clap::ValueHint;
use leasehand_client::{Provider, SignIn, SignedIn};
use leasehand_model::check_secure_url;
use leasehand_model::id_token::nonce;
use leasehand_transport::{explain, files};
use reqwest::{Certificate, Proxy, RequestBuilder, Url, redirect};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use crate::context::Context;
use crate::exit::{Failure, Kind};
use crate::query::Query;

/// Where a provider sends the browser back to.
pub const CALLBACK: &str = "/callback";

const ANSWER_WITHIN: Duration = Duration::from_secs(15);
const MAX_ANSWER_BYTES: usize = 512 << 10;
/// The device flow's pause between questions if the provider names none, and what `slow_down` adds to it.
const POLL_STEP: Duration = Duration::from_secs(5);
const MAX_DEVICE_WAIT: Duration = Duration::from_secs(1800);

#[derive(clap::Args)]
pub struct Options {
    /// A file with the client's secret, for a provider that asks for one
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub client_secret_file: Option<PathBuf>,
}

/// How this machine reaches providers.
#[derive(Clone)]
pub struct Settings {
    client_secret: Option<String>,
    /// As `--proxy` takes it.
    proxy: String,
}

/// A provider whose endpoints have been discovered.
pub struct Oidc {
    sign_in: SignIn,
    provider: Provider,
    http: reqwest::Client,
    discovery: Value,
    client_secret: Option<String>,
}

/// One try at signing in through a browser. Its state, its PKCE verifier and its nonce all follow from one secret, so a
/// server can leave that with the browser, and keep nothing for the strangers who begin and never come back.
pub struct Attempt(pub String);

/// A device flow that waits for its user.
pub struct Device {
    pub url: String,
    pub user_code: String,
    code: String,
    interval: Duration,
    deadline: Instant,
}

impl Options {
    pub fn settings(&self, cx: &Context) -> Result<Settings, Failure> {
        let secret = self.client_secret_file.as_deref().map(files::require).transpose().map_err(Failure::invalid)?;
        let proxy = cx.global.proxy.clone().or_else(|| std::env::var("LEASEHAND_PROXY").ok()).unwrap_or_default();
        Ok(Settings { client_secret: secret.map(|text| text.trim().to_owned()), proxy: proxy.trim().to_owned() })
    }
}

impl Settings {
    fn http(&self, provider: &Provider) -> reqwest::Result<reqwest::Client> {
        let mut builder = reqwest::Client::builder()
            .user_agent(concat!("leasehand/", env!("CARGO_PKG_VERSION")))
            .redirect(redirect::Policy::none())
            .timeout(ANSWER_WITHIN);
        builder = match self.proxy.to_ascii_lowercase().as_str() {
            "env" => builder,
            "" | "none" => builder.no_proxy(),
            _ => builder.proxy(Proxy::all(&self.proxy)?),
        };
        if !provider.ca.is_empty() {
            builder = builder.tls_certs_only(Certificate::from_pem_bundle(provider.ca.as_bytes())?);
        }
        builder.build()
    }
}

impl Oidc {
    pub async fn discover(sign_in: &SignIn, settings: &Settings) -> Result<Oidc, Failure> {
        let provider = sign_in.provider().await?;
        check_secure_url("url", &provider.url).map_err(|_| {
            Failure::invalid(format_args!(
                "issuer {} has no provider to sign in at; use --token-file",
                sign_in.issuer()
            ))
        })?;
        let http = settings.http(&provider).map_err(|error| unavailable(&provider, &error))?;
        let url = format!("{}/.well-known/openid-configuration", provider.url.trim_end_matches('/'));
        let discovery = ask(&provider, http.get(url)).await?;
        if discovery["issuer"] != provider.url {
            let (ours, theirs) = (&provider.url, discovery["issuer"].to_string());
            return Err(Failure::invalid(format_args!(
                "the provider at {ours} calls itself {theirs:.200}, and the issuer's `url` must be exactly that"
            )));
        }
        Ok(Oidc { sign_in: sign_in.clone(), provider, http, discovery, client_secret: settings.client_secret.clone() })
    }

    pub fn redirect_port(&self) -> Option<u16> {
        self.provider.redirect_port
    }

    /// Where to send the browser.
    pub fn authorization_url(&self, attempt: &Attempt, redirect_uri: &str) -> Result<Url, Failure> {
        let mut url = self.endpoint("authorization_endpoint")?;
        url.query_pairs_mut().extend_pairs([
            ("response_type", "code"),
            ("client_id", &self.provider.client_id),
            ("redirect_uri", redirect_uri),
            ("scope", &self.provider.scopes.join(" ")),
            ("state", &attempt.state()),
            ("nonce", &nonce(&attempt.derive("nonce"))),
            ("code_challenge", &hashed(attempt.derive("verifier"))),
            ("code_challenge_method", "S256"),
        ]);
        Ok(url)
    }

    /// Signs in with what the browser has brought back. The caller must have found the attempt by its state.
    pub async fn finish(&self, attempt: &Attempt, redirect_uri: &str, query: &Query) -> Result<SignedIn, Failure> {
        if !["", &self.provider.url].contains(&query.text("iss")) {
            return Err(Failure::new(Kind::Denied, "the answer comes from another provider than the issuer's"));
        } else if query.text("code").is_empty() {
            return Err(refusal(query.text("error"), query.text("error_description")));
        }
        let form = [
            ("grant_type", "authorization_code"),
            ("code", query.text("code")),
            ("redirect_uri", redirect_uri),
            ("code_verifier", &attempt.derive("verifier")),
        ];
        let answer = self.post("token_endpoint", &form).await?;
        Ok(self.sign_in.with_token_and_nonce(field(&answer, "id_token")?, &attempt.derive("nonce")).await?)
    }

    pub async fn begin_on_device(&self) -> Result<Device, Failure> {
        let answer = self.post("device_authorization_endpoint", &[("scope", &self.provider.scopes.join(" "))]).await?;
        let seconds = |name: &str| answer[name].as_u64().map(Duration::from_secs);
        let code = field(&answer, "device_code")?.to_owned();
        // Google spells the address's key in its own way.
        let url = field(&answer, "verification_uri").or_else(|_| field(&answer, "verification_url"))?;
        Ok(Device {
            url: answer["verification_uri_complete"].as_str().unwrap_or(url).to_owned(),
            user_code: field(&answer, "user_code")?.to_owned(),
            code,
            interval: seconds("interval").unwrap_or(POLL_STEP).clamp(Duration::from_secs(1), MAX_DEVICE_WAIT),
            deadline: Instant::now() + seconds("expires_in").unwrap_or(MAX_DEVICE_WAIT).min(MAX_DEVICE_WAIT),
        })
    }

    /// The device flow has no nonce.
    pub async fn finish_on_device(&self, mut device: Device) -> Result<SignedIn, Failure> {
        let form = [("grant_type", "urn:ietf:params:oauth:grant-type:device_code"), ("device_code", &device.code)];
        while Instant::now() < device.deadline {
            sleep(device.interval).await;
            let answer = self.post("token_endpoint", &form).await?;
            match answer["error"].as_str() {
                Some("authorization_pending") => {}
                Some("slow_down") => device.interval += POLL_STEP,
                _ => return Ok(self.sign_in.with_token(field(&answer, "id_token")?).await?),
            }
        }
        Err(Failure::new(Kind::Denied, "the code expired before anybody entered it; sign in again"))
    }

    async fn post(&self, endpoint: &str, form: &[(&str, &str)]) -> Result<Value, Failure> {
        let mut form = [form, &[("client_id", &self.provider.client_id)]].concat();
        let mut request = self.http.post(self.endpoint(endpoint)?);
        let methods = self.discovery["token_endpoint_auth_methods_supported"].as_array();
        match &self.client_secret {
            Some(secret) if methods.is_some_and(|all| all.contains(&"client_secret_post".into())) => {
                form.push(("client_secret", secret));
            }
            Some(secret) => request = request.basic_auth(&self.provider.client_id, Some(secret)),
            None => {}
        }
        ask(&self.provider, request.form(&form)).await
    }

    fn endpoint(&self, name: &str) -> Result<Url, Failure> {
        let advice = if name.starts_with("device") { "sign in without --device" } else { "use --token-file" };
        let missing = || Failure::invalid(format_args!("the provider {} has no `{name}`; {advice}", self.provider.url));
        let url = self.discovery[name].as_str().ok_or_else(missing)?;
        check_secure_url(name, url).map_err(|refusal| Failure::invalid(format_args!("the provider's {refusal}")))?;
        Url::parse(url).map_err(|error| Failure::invalid(format_args!("the provider's `{name}` is no URL: {error}")))
    }
}

impl Attempt {
    pub fn new() -> Result<Attempt, Failure> {
        random_secret().map(Attempt)
    }

    /// What the provider sends back, by which an answer is known to be for this attempt.
    pub fn state(&self) -> String {
        self.derive("state")
    }

    fn derive(&self, purpose: &str) -> String {
        hashed(format!("{purpose} {}", self.0))
    }
}

/// 192 bits, as text that fits an address and a cookie.
pub fn random_secret() -> Result<String, Failure> {
    let mut bytes = [0; 24];
    aws_lc_rs::rand::fill(&mut bytes).map_err(|_| Failure::internal("the system's random source does not work"))?;
    Ok(BASE64_URL_SAFE_NO_PAD.encode(bytes))
}

/// The SHA-256 of some text, in the same form.
pub fn hashed(text: impl AsRef<[u8]>) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(digest(&SHA256, text.as_ref()))
}

/// The answer's JSON, which may be a provider's refusal with its `error`.
async fn ask(provider: &Provider, request: RequestBuilder) -> Result<Value, Failure> {
    let failed = |error: reqwest::Error| unavailable(provider, &error);
    let mut response = request.header("accept", "application/json").send().await.map_err(failed)?;
    let mut body = Vec::new();
    while body.len() <= MAX_ANSWER_BYTES
        && let Some(chunk) = response.chunk().await.map_err(failed)?
    {
        body.extend_from_slice(&chunk);
    }
    let (status, url) = (response.status(), response.url());
    let answer =
        serde_json::from_slice::<Value>(&body).ok().filter(|json| status.is_success() || json["error"].is_string());
    let unusable = if status.is_success() { "no JSON of up to 512 KiB".to_owned() } else { status.to_string() };
    answer.ok_or_else(|| Failure::new(Kind::Unavailable, format_args!("the provider answered {url} with {unusable}")))
}

fn field<'a>(answer: &'a Value, name: &str) -> Result<&'a str, Failure> {
    match (answer[name].as_str(), answer["error"].as_str()) {
        (Some(text), None) => Ok(text),
        (_, Some(error)) => Err(refusal(error, answer["error_description"].as_str().unwrap_or_default())),
        (None, None) => Err(Failure::new(Kind::Denied, format_args!("the provider's answer has no `{name}`"))),
    }
}

fn refusal(error: &str, description: &str) -> Failure {
    let advice = match error {
        "invalid_client" | "unauthorized_client" => "; if it wants a secret, give --client-secret-file",
        _ => "",
    };
    let said = format!("{error:.100} {description:.300}");
    Failure::new(Kind::Denied, format_args!("the provider refused: {:?}{advice}", said.trim()))
}

fn unavailable(provider: &Provider, error: &reqwest::Error) -> Failure {
    Failure::new(Kind::Unavailable, format_args!("cannot reach the provider {}: {}", provider.url, explain(error)))
}
