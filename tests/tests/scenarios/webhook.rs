//! Events that arrive as HTTPS posts. The sender is curl.

use std::io::{Read, Write};
use std::net::TcpStream;

use leasehand_client::EventKind;
use leasehand_tests::etcd::EtcdCluster;
use leasehand_tests::harness::{Cluster, Launch, PATIENCE, Sandbox, unused_address, wait_for};
use serde_json::{Value, json};

use crate::emit::AWKWARD;
use crate::rules::{add, settled};

const TOKEN: &str = "0123456789abcdef:0123";
const BEARER: [&str; 2] = ["--oauth2-bearer", TOKEN];

/// One controller's webhook.
struct Hook {
    sandbox: Sandbox,
    address: String,
    ca: String,
}

impl Hook {
    /// Starts a controller again, with a webhook.
    async fn open(cluster: &mut Cluster, controller: usize, flags: &[&str]) -> Hook {
        let (address, token) = (unused_address(), cluster.sandbox.write("token", format!("\u{feff}{TOKEN}\r\n")));
        let daemon = &mut cluster.controllers[controller];
        daemon.stop().await.exits(0);
        daemon.launch = daemon.launch.clone().args(["--webhook", &address, "--webhook-token-file", &token]).args(flags);
        daemon.restart();
        daemon.process().wait_to_print("taking events").await;
        Hook { sandbox: cluster.sandbox.clone(), address, ca: format!("{}/ca.pem", cluster.profile()) }
    }

    fn curl(&self, path: &str) -> Launch {
        let curl = self.sandbox.program("curl").args(["-sS", "--cacert", &self.ca, "--write-out", "%{http_code}"]);
        curl.args(["--connect-to", &format!("localhost:443:{}", self.address), &format!("https://localhost{path}")])
    }

    /// The header with which GitHub would sign this body.
    async fn signature(&self, body: &str) -> String {
        let script = "import hmac, sys; print(hmac.digest(sys.argv[1].encode(), sys.argv[2].encode(), 'sha256').hex())";
        let signed = self.sandbox.program("python3").args(["-c", script, TOKEN, body]).run().await.exits(0);
        format!("X-Hub-Signature-256: sha256={}", signed.stdout.trim())
    }

    async fn post(&self, path: &str, body: impl AsRef<[u8]>, flags: &[&str]) -> (u16, Value) {
        let body = format!("@{}", self.sandbox.write("body", body));
        let answer = self.curl(path).args(["--data-binary", &body]).args(flags).run().await.exits(0);
        let (body, status) = answer.stdout.rsplit_once('\n').unwrap_or(("null", &answer.stdout));
        (status.parse().unwrap(), serde_json::from_str(body).unwrap())
    }
}

#[tokio::test]
async fn a_post_becomes_an_event_that_starts_a_rule() {
    let mut cluster = Cluster::start(1).await;
    let hook = Hook::open(&mut cluster, 0, &["--webhook-tag", "{{ path }}/{{ body.os }}/{{ body.error }}"]).await;
    let steps = r#"[{shell: "cat > got", cwd: WORK, stdin: "{{ event.data.text }}"}]"#;
    add(&cluster, "syslog", "napalm/syslog/junos/*", "", steps).await;
    let body = json!({"os": "junos", "error": "{{ path }}", "text": AWKWARD});
    let (status, answer) = hook.post("/napalm/syslog/?x=1", body.to_string(), &BEARER).await;
    assert_eq!((status, &answer["tag"]), (200, &json!("napalm/syslog/junos/{{ path }}")));
    let event = cluster.events("napalm/**").await.remove(0);
    assert_eq!((json!(event.seq), &*event.source, event.data), (answer["seq"].clone(), "webhook", body.to_string()));
    settled(&cluster, "syslog", 1).await;
    assert_eq!(cluster.sandbox.read("got"), AWKWARD);
}

#[tokio::test]
async fn a_forges_own_proof_is_taken_and_its_event_type_ends_the_tag() {
    let mut cluster = Cluster::start(1).await;
    let hook = Hook::open(&mut cluster, 0, &[]).await;
    let steps = r#"[{shell: "cat >> got", cwd: WORK, stdin: "{{ event.data.ref }};"}]"#;
    add(&cluster, "github", "webhook/git/push", "concurrency: 1", steps).await;
    add(&cluster, "gitlab", "webhook/git/Push_Hook", "", "[{run: [id]}]").await;
    let github = async |path: &str, body: &str, kind: &str, delivery: &str| {
        let (kind, delivery) = (format!("X-GitHub-Event: {kind}"), format!("X-GitHub-Delivery: {delivery}"));
        let (status, answer) =
            hook.post(path, body, &["-H", &hook.signature(body).await, "-H", &kind, "-H", &delivery]).await;
        assert_eq!(status, 200, "{answer}");
        (answer["tag"].as_str().unwrap().to_owned(), answer["existing"].as_bool().unwrap())
    };
    let push = r#"{"ref": "é"}"#;
    assert_eq!(github("/git", r#"{"zen": "z"}"#, "ping", "1").await, ("webhook/git/ping".into(), false));
    assert_eq!(github("/git", push, "push", "2").await, ("webhook/git/push".into(), false));
    assert_eq!(github("/git", push, "push", "2").await, ("webhook/git/push".into(), true));
    assert_eq!(github("/", push, "push", "2").await, ("webhook/push".into(), false));
    github("/git", "payload=%7B%22ref%22%3A%22a+b%22%7D", "push", "3").await;
    settled(&cluster, "github", 2).await;
    assert_eq!(cluster.sandbox.read("got"), "é;a b;");

    let (token, kind) = (format!("X-Gitlab-Token: {TOKEN}"), ["-H", "X-Gitlab-Event: Push Hook"]);
    assert_eq!(hook.post("/git", push, &[["-H", &token], kind, ["--user", "proxy:other"]].concat()).await.0, 200);
    settled(&cluster, "gitlab", 1).await;
    assert_eq!(cluster.events("webhook/git/Push_Hook").await[0].data, push);

    // A sender that the first release took keeps its tag.
    assert_eq!(
        hook.post("/git", "a=1&b=2&b=3", &[BEARER, ["-H", &token], kind].concat()).await.1["tag"],
        "webhook/git"
    );
    assert_eq!(cluster.events("webhook/git").await[0].data, r#"{"a":"1","b":["2","3"]}"#);
}

#[tokio::test]
async fn a_tags_template_sees_the_event_type_and_a_forms_fields() {
    let mut cluster = Cluster::start(0).await;
    let hook = Hook::open(&mut cluster, 0, &["--webhook-tag", "forge/{{ body.repo }}-{{ event_type }}"]).await;
    let typed = [BEARER, ["-H", "x-github-event: {{path}}"]].concat();
    assert_eq!(hook.post("/", "repo=app", &typed).await.1["tag"], "forge/app-{{path}}");
    assert_eq!(hook.post("/", "repo=app", &BEARER).await.1["tag"], "forge/app-");
}

/// Opens connections that stay idle before their handshake or their request, and then posts. It fails if the answer
/// came only once the first of them could have timed out.
const CROWD: &str = r#"
import http.client, resource, socket, ssl, sys, time
address, ca, token, stage, count, time_out = sys.argv[1:]
host, port = address.split(":")
resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))
tls, began = ssl.create_default_context(cafile=ca), time.monotonic()
tls.check_hostname = False
def stranger():
    plain = socket.create_connection((host, port))
    return tls.wrap_socket(plain) if stage == "request" else plain
idle = [stranger() for _ in range(int(count))]
sender = http.client.HTTPSConnection(address, context=tls)
sender.request("POST", "/", "{}", {"X-Gitlab-Token": token})
sys.exit(sender.getresponse().status != 200 or time.monotonic() - began >= int(time_out))
"#;

#[tokio::test]
async fn a_post_does_not_wait_for_idle_strangers_to_time_out() {
    let mut cluster = Cluster::start(0).await;
    let hook = Hook::open(&mut cluster, 0, &[]).await;
    // More than there is room for handshakes, and more than there is room for senders.
    for idle_before in [["handshake", "1100", "5"], ["request", "300", "10"]] {
        let crowd =
            hook.sandbox.program("python3").args(["-c", CROWD, &hook.address, &hook.ca, TOKEN]).args(idle_before);
        // A busy machine can be that slow too, but a webhook that lets its senders queue is so every time.
        wait_for("a post to pass the crowd", async || crowd.run().await.status.success().then_some(())).await;
    }
}

#[tokio::test]
async fn a_bad_post_is_refused_with_its_cause_and_stores_nothing() {
    let mut cluster = Cluster::start(0).await;
    let hook = Hook::open(&mut cluster, 0, &["--webhook-tag", "{{ body.kind }}/seen"]).await;
    let with = |more: [&'static str; 2]| [BEARER, more].concat();
    let (good, large) = (r#"{"kind": "a"}"#, json!({"kind": "x".repeat(600 << 10)}).to_string());
    let (long_key, long_head) =
        ["k".repeat(300), "k".repeat(64 << 10)].map(|key| format!("Idempotency-Key: {key}")).into();
    let of_another_body = hook.signature("{}").await;
    for (body, flags, status, cause) in [
        (good.as_bytes(), vec![], 401, "token"),
        (good.as_bytes(), vec!["--oauth2-bearer", &TOKEN[..20]], 401, "token"),
        (good.as_bytes(), vec!["--user", TOKEN], 401, "token"),
        (large.as_bytes(), vec![], 401, "token"),
        (good.as_bytes(), with(["-X", "PUT"]), 405, "POST"),
        (good.as_bytes(), with(["-H", "Content-Encoding: gzip"]), 415, "uncompressed"),
        (good.as_bytes(), [BEARER, ["-H", &long_key]].concat(), 400, "256 bytes"),
        (b"", BEARER.into(), 400, "not JSON"),
        (b"kind=a", with(["-H", "Content-Type: application/json"]), 400, "not JSON"),
        (br#"{"kind": "a=b""#, BEARER.into(), 400, "not JSON"),
        (good.as_bytes(), vec!["-H", "X-Gitlab-Token: 0123456789abcdef"], 401, "token"),
        (good.as_bytes(), vec!["-H", "X-Hub-Signature-256: sha256="], 401, "token"),
        (good.as_bytes(), vec!["-H", &of_another_body], 401, "not the signature"),
        (large.as_bytes(), vec!["-H", &of_another_body], 413, "512"),
        (b"\"\xff\"", BEARER.into(), 400, "UTF-8"),
        (large.as_bytes(), BEARER.into(), 413, "512"),
        (large.as_bytes(), with(["-H", "Transfer-Encoding: chunked"]), 413, "512"),
        (b"{}", BEARER.into(), 422, "body.kind"),
        (br#"{"kind": "host/h1"}"#, BEARER.into(), 422, "reserved"),
        (br#"{"kind": "a\nb"}"#, BEARER.into(), 422, "segments"),
    ] {
        let (found, answer) = hook.post("/", body, &flags).await;
        assert!(found == status && answer["error"].as_str().unwrap().contains(cause), "{flags:?}: {found} {answer}");
    }
    // The connection may be reset before the answer is read.
    assert!(!hook.curl("/").args(BEARER).args(["-H", &long_head, "-d", good]).run().await.stdout.ends_with("200"));
    assert!(cluster.events("").await.iter().all(|event| event.kind != EventKind::Emitted));
    assert_eq!(hook.post("/", good, &["--user", &format!("anyone:{TOKEN}")]).await.0, 200);
}

#[tokio::test]
async fn any_controller_takes_a_post_and_answers_only_once_it_is_stored() {
    let etcd = EtcdCluster::start(1).await;
    let mut cluster = Cluster::builder().etcd(etcd.endpoints(), 2).hosts(0).start().await;
    let leader = cluster.leader().await;
    let hook = Hook::open(&mut cluster, 1 - leader, &[]).await;
    let keyed = [BEARER, ["-H", "Idempotency-Key: k"]].concat();
    let (status, first) = hook.post("/", "[1]", &keyed).await;
    assert_eq!((status, &first["tag"], &first["existing"]), (200, &json!("webhook"), &json!(false)));

    cluster.controllers[leader].kill();
    let (status, again) = hook.post("/", "[1]", &keyed).await;
    assert_eq!((status, &again["seq"], &again["existing"]), (200, &first["seq"], &json!(true)));
    assert_eq!(hook.post("/", "[2]", &keyed).await.0, 409);
    assert_eq!(hook.post("/a/b", "null", &BEARER).await.1["tag"], "webhook/a/b");
    assert_eq!(cluster.events("webhook/**").await.len(), 2);

    drop(etcd);
    assert_eq!(hook.post("/", "[3]", &BEARER).await.0, 503);
}

#[tokio::test]
async fn the_webhook_can_show_a_certificate_of_another_authority_and_drops_a_silent_caller() {
    let mut cluster = Cluster::start(0).await;
    let dir = cluster.sandbox.path("other");
    cluster.sandbox.leasehand(["init", "--dir", &dir]).run().await.exits(0);
    let authority = leasehand_controller::pki::Authority::open(dir.as_ref()).unwrap();
    let other = authority.own_credentials(&[]).unwrap();
    let profile = cluster.sandbox.path("other-profile");
    other.save(profile.as_ref()).unwrap();
    let (certificate, key) = (format!("{profile}/cert.pem"), format!("{profile}/key.pem"));
    let hook = Hook::open(&mut cluster, 0, &["--webhook-cert", &certificate, "--webhook-key", &key]).await;

    let mut silent = TcpStream::connect(&hook.address).unwrap();
    silent.write_all(&[0x16]).unwrap();
    hook.curl("/").run().await.exits(60);
    let hook = Hook { ca: format!("{profile}/ca.pem"), ..hook };
    assert_eq!(hook.post("/", "{}", &BEARER).await.0, 200);
    silent.set_read_timeout(Some(PATIENCE)).unwrap();
    silent.read_to_end(&mut Vec::new()).unwrap();
}

#[tokio::test]
async fn a_mistake_in_the_webhooks_settings_stops_the_controller_at_its_start() {
    let sandbox = Sandbox::create();
    let (dir, own, hook) = (sandbox.path("dir"), unused_address(), unused_address());
    sandbox.leasehand(["init", "--dir", &dir]).run().await.exits(0);
    let (token, short) = (sandbox.write("token", TOKEN), sandbox.write("short", "secret\n"));
    let with = |more: &[&'static str]| [&["--webhook", &hook, "--webhook-token-file", &token], more].concat();
    for (flags, cause) in [
        (vec!["--webhook", &hook], "--webhook-token-file"),
        (vec!["--webhook", &hook, "--webhook-token-file", &short], "at least 16"),
        (vec!["--webhook", &hook, "--webhook-token-file", "absent"], "cannot read absent"),
        (vec!["--webhook", &own, "--webhook-token-file", &token], "already in use"),
        (vec!["--webhook", "127.0.0.1", "--webhook-token-file", &token], "a port"),
        (with(&["--webhook-tag", "a/{{ bdoy.x }}"]), "bdoy"),
        (with(&["--webhook-tag", "a/{{ body."]), "--webhook-tag"),
        (with(&["--webhook-tag", "run/{{ body.x }}"]), "reserved"),
        (with(&["--webhook-cert", "token", "--webhook-key", "token"]), "no PEM certificate"),
    ] {
        sandbox.leasehand(["controller", "--dir", &dir, "--listen", &own]).args(flags).run().await.exits(2).says(cause);
    }
}
