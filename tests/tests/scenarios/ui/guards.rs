//! Whom the dashboard's server answers, asked in plain HTTP.

use leasehand_client::RunState;
use leasehand_tests::harness::procfs::Signal;
use leasehand_tests::harness::{Cluster, GATE, Launch, Process, Sandbox, in_time, wait_for};
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

struct Dashboard {
    process: Process,
    address: String,
    token: String,
}

struct Answer {
    status: u16,
    head: String,
    body: String,
}

impl Dashboard {
    async fn start(launch: Launch) -> Dashboard {
        let process = launch.spawn();
        process.wait_to_print("the link works once").await;
        let printed = process.stdout();
        let url = printed.lines().find_map(|line| line.strip_prefix("dashboard: http://")).unwrap();
        let (address, token) = url.split_once("/#token=").unwrap();
        Dashboard { process, address: address.into(), token: token.into() }
    }

    async fn send(&self, request: &str, headers: &[&str]) -> Answer {
        let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
        let (mut stream, mut answer) = (TcpStream::connect(&self.address).await.unwrap(), Vec::new());
        stream.write_all(format!("{request} HTTP/1.1\r\n{headers}Connection: close\r\n\r\n").as_bytes()).await.unwrap();
        in_time("an answer", stream.read_to_end(&mut answer)).await.unwrap();
        let answer = String::from_utf8(answer).unwrap();
        let (head, body) = answer.split_once("\r\n\r\n").unwrap();
        Answer { status: head[9..12].parse().unwrap(), head: head.into(), body: body.into() }
    }

    /// Asks as the page does.
    async fn ask(&self, request: &str, secret: &str) -> Answer {
        let (host, origin) = (format!("Host: {}", self.address), format!("Origin: http://{}", self.address));
        self.send(request, &[&host, &origin, &format!("Authorization: Bearer {secret}")]).await
    }

    async fn sign_in(&self) -> String {
        self.ask("POST /api/session", &self.token).await.json()["session"].as_str().unwrap().into()
    }
}

impl Answer {
    fn json(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.body);
        serde_json::from_str(&self.body).unwrap()
    }
}

#[tokio::test]
async fn the_token_opens_one_session_and_nothing_else() {
    let cluster = Cluster::start(0).await;
    let (ui, other) = (Dashboard::start(cluster.cli(["ui"])).await, Dashboard::start(cluster.cli(["ui"])).await);
    assert!(ui.address.starts_with("127.0.0.1:"));
    for wrong in ["", &ui.token[1..], &other.token] {
        assert_eq!(ui.ask("POST /api/session", wrong).await.status, 401);
    }
    assert_eq!(ui.ask("GET /api/session", &ui.token).await.status, 401);
    assert_eq!(ui.ask("GET /api/me", &ui.token).await.status, 401);

    let session = ui.sign_in().await;
    let again = ui.ask("POST /api/session", &ui.token).await;
    assert!(again.status == 401 && again.body.contains("already been used"), "{}", again.body);
    assert_eq!(ui.ask("GET /api/me", &session).await.json()["user"], "admin");
    for wrong in ["", &ui.token, &other.sign_in().await] {
        for request in ["GET /api/hosts", "GET /api/audit", "POST /api/cancel", "POST /api/start", "POST /api/approve"]
        {
            assert_eq!(ui.ask(request, wrong).await.status, 401, "{request}");
        }
    }
    let port = ui.address.split_once(':').unwrap().1;
    cluster.cli(["ui", "--port", port]).run().await.exits(2).says("already in use");
    ui.process.signal(Signal::INT);
    ui.process.wait().await.exits(0);
}

#[tokio::test]
async fn another_host_or_origin_is_refused_even_with_the_session() {
    let cluster = Cluster::start(1).await;
    let ui = Dashboard::start(cluster.cli(["ui"])).await;
    let (bearer, own) = (format!("Authorization: Bearer {}", ui.sign_in().await), format!("Host: {}", ui.address));
    let port = ui.address.split_once(':').unwrap().1;
    for request in ["GET /", "GET /api/me"] {
        for host in ["example.test:PORT", "localhost.example.test:PORT", "127.0.0.1:1", "127.0.0.1", ""] {
            let host = format!("Host: {}", host.replace("PORT", port));
            assert_eq!(ui.send(request, &[&host, &bearer]).await.status, 421, "{host}");
        }
        assert_eq!(ui.send(request, &[&format!("Host: LocalHost:{port}"), &bearer]).await.status, 200);
        assert_eq!(ui.send(request, &[&own, "Origin: http://127.0.0.1:1", &bearer]).await.status, 403);
    }

    let run = cluster.submit("h1", cluster.shell(GATE)).await;
    let cancel = format!("POST /api/cancel?run={run}");
    for origin in ["Accept: */*", "Origin: null", "Origin: http://127.0.0.1:1", "Origin: http://example.test"] {
        assert_eq!(ui.send(&cancel, &[&own, origin, &bearer]).await.status, 403, "{origin}");
    }
    assert_eq!(ui.send(&cancel.replace("POST", "GET"), &[&own, &bearer]).await.status, 404);
    cluster.open_gate();
    assert_eq!(cluster.client.wait(run).await.unwrap().state, RunState::Succeeded);
}

#[tokio::test]
async fn every_answer_is_locked_down_and_bad_requests_are_explained() {
    let cluster = Cluster::start(0).await;
    let ui = Dashboard::start(cluster.cli(["ui"])).await;
    let session = ui.sign_in().await;
    for (request, status, says) in [
        ("GET /", 200, "<title>"),
        ("GET /api/status", 200, "controllers"),
        ("GET /../Cargo.toml", 404, "nothing at this address"),
        ("GET /api/runs?state=asleep", 400, "state: "),
        ("GET /api/hosts?target=%ff", 400, "percent-encoded"),
        ("POST /api/cancel?run=last", 400, "not a run id"),
        ("POST /api/approve?run=last", 400, "not a run id"),
        ("POST /api/plan", 400, "the form cannot be read"),
        ("GET /api/runbook?name=missing", 404, "missing"),
        ("GET /api/audit-entry?seq=999999", 404, "no entry 999999"),
        ("GET /login", 404, "nothing at this address"),
        ("POST /api/logout", 404, "nothing at this address"),
        ("DELETE /api/runs", 501, "GET or POST"),
    ] {
        let answer = ui.ask(request, &session).await;
        assert!(answer.status == status && answer.body.contains(says), "{request}: {} {}", answer.head, answer.body);
        for header in ["content-security-policy: default-src 'none'", "cache-control: no-store", "nosniff"] {
            assert!(answer.head.contains(header), "{request}: {}", answer.head);
        }
        assert!(!answer.head.contains("unsafe-") && !answer.head.contains("set-cookie"));
    }
    let host = format!("Host: {}", ui.address);
    let (origin, length) = (format!("Origin: http://{}", ui.address), "Content-Length: 1000000000");
    // The last may have a body, but a stranger's is not waited for.
    for (request, status) in [("GET /", 413), ("POST /api/cancel", 413), ("POST /api/start", 401)] {
        assert_eq!(ui.send(request, &[&host, &origin, length]).await.status, status, "{request}");
    }
}

#[tokio::test]
async fn pages_of_events_join_with_no_gap_and_nothing_twice() {
    let cluster = Cluster::start(0).await;
    let tags = (0..450).map(|number| format!("test/{}/{number}", if number % 100 == 7 { "rare" } else { "common" }));
    let emitted = tags.map(|tag| cluster.client.emit(leasehand_client::Emission::new(tag)));
    futures::future::try_join_all(emitted).await.unwrap();
    let ui = Dashboard::start(cluster.cli(["ui"])).await;
    let session = ui.sign_in().await;
    for (tag, count) in [("test/**", 450), ("test/rare/*", 5)] {
        let (mut seen, mut through) = (Vec::new(), String::new());
        while through != "0" {
            let page = ui.ask(&format!("GET /api/events?tag={tag}&through={through}"), &session).await.json();
            let events = page["events"].as_array().unwrap();
            assert!(events.len() <= 200);
            seen.extend(events.iter().map(|event| event["seq"].as_u64().unwrap()));
            through = page["from"].to_string();
        }
        let logged: Vec<_> = cluster.events(tag).await.iter().rev().map(|event| event.seq).collect();
        assert_eq!((seen.len(), seen), (count, logged));
    }
}

#[tokio::test]
async fn under_dev_it_shows_the_cluster_that_other_terminals_find() {
    let sandbox = Sandbox::create();
    let ui = Dashboard::start(sandbox.leasehand(["dev", "--hosts", "3", "ui"])).await;
    let session = ui.sign_in().await;
    sandbox.leasehand(["run", "all", "--", "true"]).run().await.exits(0);
    assert_eq!(ui.ask("GET /api/runs", &session).await.json()[0]["counts"]["succeeded"], 3);
    ui.process.signal(Signal::INT);
    ui.process.wait().await.exits(0);
    wait_for("dev's processes to end", async || sandbox.processes().is_empty().then_some(())).await;
}
