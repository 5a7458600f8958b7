//! Measures what a team's open dashboards cost a command on a large fleet.

use std::cell::Cell;
use std::time::{Duration, Instant, UNIX_EPOCH};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use futures::future::join_all;
use leasehand_tests::harness::{Cluster, Process, unused_address};
use leasehand_tests::receiver::HttpReceiver;
use rcgen::{CertificateParams, KeyPair, PKCS_ED25519, SigningKey};
use reqwest::header::{COOKIE, ETAG, IF_NONE_MATCH, LOCATION, ORIGIN, SET_COOKIE};
use reqwest::{Certificate, Client, Response, StatusCode, Url, redirect};
use serde_json::{Value, json};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::fleet::Fleet;
use crate::measure::Target::{self, AtMost};
use crate::measure::{Side, judge, take_turns};
use crate::scale::until_online;

/// What the pages of the fleet and of the runs ask for, and every how many milliseconds.
const PAGES: [&[(&str, u64)]; 2] = [&[("status", 3_000), ("hosts", 2_000)], &[("runs?limit=200", 1_500)]];
/// What every page asks for besides, to count the approvals in its header.
const HEADER: (&str, u64) = ("approvals", 10_000);
/// A page rests for this many times as long as an answer took, as in `cli/ui/live.js`.
const REST_FACTOR: u32 = 3;
/// A turn lasts longer than the dashboard keeps any listing, so its commands meet the making of new ones.
const COMMANDS: u32 = 100;
const PAUSE_SECONDS: f32 = 0.1;

#[derive(clap::Args)]
pub struct Args {
    /// How many simulated agents
    #[arg(long, default_value_t = 10_000)]
    hosts: usize,
    /// How many people have the dashboard open, half at the fleet and half at the runs
    #[arg(long, default_value_t = 50)]
    viewers: usize,
    /// How many turns each side takes
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
}

pub async fn run(Args { hosts, viewers, rounds }: Args) {
    let (cluster, mut fleet) = (Cluster::start(0).await, Fleet::default());
    fleet.grow(&cluster, hosts, "all").await;
    until_online(&cluster, hosts).await;
    let dashboard = Dashboard::start(&cluster).await;
    let viewers = join_all((0..viewers).map(|number| dashboard.sign_in(number))).await;

    let slowest = Cell::new(Duration::ZERO);
    let open = async || {
        let pages = open_pages(&viewers).await;
        let (mean, worst) = commands(&cluster).await;
        slowest.set(slowest.get().max(worst));
        close(pages).await;
        mean
    };
    let sides = vec![Side::new("open", open), Side::new("none", || async { commands(&cluster).await.0 })];
    let medians = take_turns("one command, as the mean of a turn", rounds.into(), Duration::from_secs(1), sides).await;
    medians.ratio("open", "none", AtMost(1.5));
    judge("milliseconds for the slowest command beside them", slowest.get().as_secs_f64() * 1e3, Target::None);
}

/// The mean time and the longest. A median would hide the few commands that wait behind a listing of the fleet.
///
/// A shell starts and times them. This process holds the fleet, so a fork of it takes longer than a command does.
async fn commands(cluster: &Cluster) -> (Duration, Duration) {
    let script = format!(
        r#"for _ in {{1..{COMMANDS}}}; do
            sleep {PAUSE_SECONDS}; began=${{EPOCHREALTIME/./}}; "$@" >&2; echo $((${{EPOCHREALTIME/./}} - began))
        done"#
    );
    let shell = cluster.cli(["run", "sim-0", "--", "true"]).through(["bash", "-ec", &script, "bash"]);
    let printed = shell.run().await.exits(0).stdout;
    let times = Vec::from_iter(printed.lines().map(|line| Duration::from_micros(line.parse().unwrap())));
    (times.iter().sum::<Duration>() / COMMANDS, times.into_iter().max().unwrap())
}

/// Returns once every page has loaded.
async fn open_pages(viewers: &[Viewer]) -> JoinSet<()> {
    let parts = viewers.iter().zip(PAGES.iter().cycle());
    let parts = parts.flat_map(|(viewer, page)| page.iter().chain([&HEADER]).map(move |part| (viewer.clone(), *part)));
    let load = async |(viewer, (route, every)): (Viewer, (&'static str, u64))| {
        let tag = viewer.read(route, "").await;
        (viewer, route, Duration::from_millis(every), tag)
    };
    let loaded = join_all(parts.map(load)).await;
    loaded.into_iter().map(|(viewer, route, every, tag)| viewer.poll(route, every, tag)).collect()
}

async fn close(mut pages: JoinSet<()>) {
    assert!(pages.try_join_next().is_none(), "a page has stopped asking");
    pages.shutdown().await;
}

/// `leasehand ui --listen`, with a stand-in for the provider.
struct Dashboard {
    origin: String,
    certificate: Certificate,
    _processes: (Process, HttpReceiver),
}

impl Dashboard {
    async fn start(cluster: &Cluster) -> Dashboard {
        let (provider, address, key) = (HttpReceiver::start().await, unused_address(), KeyPair::generate().unwrap());
        let issuer = cluster.sandbox.write("issuer.json", act_as_provider(&provider).to_string());
        let added = cluster.cli(["issuer", "add", &issuer, "--json"]).run().await.exits(0).json();
        let host = address.split_once(':').unwrap().0.to_owned();
        let certificate = CertificateParams::new([host]).unwrap().self_signed(&key).unwrap().pem();
        let process = cluster
            .cli(["ui", "--listen", &address, "--login", added["link"].as_str().unwrap()])
            .args(["--cert", &cluster.sandbox.write("ui.pem", &certificate)])
            .args(["--key", &cluster.sandbox.write("ui.key", key.serialize_pem())])
            .spawn();
        process.wait_to_print("redirect address").await;
        let certificate = Certificate::from_pem(certificate.as_bytes()).unwrap();
        Dashboard { origin: format!("https://{address}"), certificate, _processes: (process, provider) }
    }

    async fn sign_in(&self, number: usize) -> Viewer {
        let builder = Client::builder().no_proxy().redirect(redirect::Policy::none());
        let (http, origin) = (builder.tls_certs_only([self.certificate.clone()]).build().unwrap(), self.origin.clone());
        let begun = http.get(format!("{origin}/login")).send().await.unwrap();
        let asked = Url::parse(location(&begun)).unwrap();
        let parameter = |name: &str| asked.query_pairs().find(|(key, _)| key == name).unwrap().1;
        let callback = format!("{origin}/callback?state={}&code={number}.{}", parameter("state"), parameter("nonce"));
        let finished = http.get(callback).header(COOKIE, cookies(&begun)).send().await.unwrap();
        let (token, cookie) = (location(&finished).strip_prefix("/#token=").unwrap(), cookies(&finished));
        let redeem = http.post(format!("{origin}/api/session")).header(ORIGIN, &origin).header(COOKIE, &cookie);
        let answer = redeem.bearer_auth(token).send().await.unwrap().bytes().await.unwrap();
        let secret = serde_json::from_slice::<Value>(&answer).unwrap()["session"].as_str().unwrap().to_owned();
        Viewer { http, origin, cookie, secret }
    }
}

#[derive(Clone)]
struct Viewer {
    http: Client,
    origin: String,
    cookie: String,
    secret: String,
}

impl Viewer {
    /// Returns the answer's tag, which is empty if it has none.
    async fn read(&self, route: &str, known: &str) -> String {
        let request = self.http.get(format!("{}/api/{route}", self.origin)).bearer_auth(&self.secret);
        let response = request.header(COOKIE, &self.cookie).header(IF_NONE_MATCH, known).send().await.unwrap();
        assert!(matches!(response.status(), StatusCode::OK | StatusCode::NOT_MODIFIED), "{response:?}");
        let tag = response.headers().get(ETAG).map_or("", |tag| tag.to_str().unwrap()).to_owned();
        response.bytes().await.unwrap();
        tag
    }

    /// People do not open their pages in step, so the first rest is a random part of the interval.
    async fn poll(self, route: &str, every: Duration, mut tag: String) {
        let mut rest = every.mul_f64(fastrand::f64());
        loop {
            sleep(rest).await;
            let began = Instant::now();
            tag = self.read(route, &tag).await;
            rest = every.max(began.elapsed() * REST_FACTOR);
        }
    }
}

/// Has the server trade any code of the form `SUBJECT.NONCE` for a token. Returns the issuer's definition.
fn act_as_provider(server: &HttpReceiver) -> Value {
    let (url, key) = (server.url("/oidc"), KeyPair::generate_for(&PKCS_ED25519).unwrap());
    let jwks = json!({"keys": [{"kty": "OKP", "crv": "Ed25519", "x": encode(key.public_key_raw())}]}).to_string();
    let grants = json!([{"claims": {"groups": "staff"}, "role": "viewer"}]);
    let issuer = json!({"name": "corp", "url": url, "client_id": "leasehand", "jwks": jwks, "grants": grants});
    let discovery = json!({"issuer": url, "authorization_endpoint": url, "token_endpoint": url}).to_string();
    server.respond(move |request| {
        let code = request.body.split('&').find_map(|pair| pair.strip_prefix("code=")?.split_once('.'));
        let Some((subject, nonce)) = code else { return http::Response::new(discovery.clone()) };
        let now = UNIX_EPOCH.elapsed().unwrap().as_secs();
        let claims = json!({
            "iss": url, "aud": "leasehand", "sub": format!("viewer-{subject}"), "groups": ["staff"], "nonce": nonce,
            "iat": now, "exp": now + 600,
        });
        let message = format!("{}.{}", encode(r#"{"alg": "EdDSA"}"#), encode(claims.to_string()));
        let token = format!("{message}.{}", encode(key.sign(message.as_bytes()).unwrap()));
        http::Response::new(json!({"id_token": token}).to_string())
    });
    issuer
}

fn encode(bytes: impl AsRef<[u8]>) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(bytes)
}

fn location(response: &Response) -> &str {
    response.headers()[LOCATION].to_str().unwrap()
}

/// Those that it sets, as a browser sends them back.
fn cookies(response: &Response) -> String {
    let pairs = response.headers().get_all(SET_COOKIE).iter().filter_map(|line| line.to_str().ok()?.split(';').next());
    Vec::from_iter(pairs).join("; ")
}
