//! The dashboard in real Chromium, against a real cluster. The Python files beside this one drive the browser.

mod guards;

use std::env;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use leasehand_client::{HostState, TokenSpec};
use leasehand_proto::v1::{self, enrolment_client::EnrolmentClient};
use leasehand_tests::harness::{Cluster, skip, unused_address};
use leasehand_transport::{JoinToken, PrivateKey, Trust};

use crate::access::dial;

/// A script has many steps, and each of them has a limit of its own.
const SCRIPT_WITHIN: Duration = Duration::from_secs(600);
/// The absolute path of a folder in which `team.py` and `work.py` save pictures of the pages that they visit.
const SCREENSHOTS: &str = "LEASEHAND_TEST_SCREENSHOTS";

/// The Python that has Playwright, if there is a browser for it to drive.
fn python() -> Option<PathBuf> {
    let python = env::home_dir()?.join(".cache/leasehand-tests/python/bin/python");
    let chromium = env::split_paths(&env::var_os("PATH")?).any(|dir| dir.join("chromium").exists());
    let found = (chromium && python.exists()).then_some(python);
    if found.is_none() {
        skip("chromium and Playwright, which scripts/test installs");
    }
    found
}

/// The same, if there is also a provider to sign in at.
fn python_with_provider() -> Option<PathBuf> {
    if !env::home_dir()?.join(".cache/leasehand-tests/glewlwyd").exists() {
        skip("glewlwyd, which scripts/test installs");
        return None;
    }
    python()
}

/// Runs a script, which gets the `leasehand` binary as its argument and the admin's profile in its environment.
async fn browse(python: PathBuf, script: &str, cluster: &Cluster) {
    let script = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/scenarios/ui").join(script);
    let launch = cluster.cli([""; 0]).through([python, "-B".into(), script]).named("browser");
    let launch = launch.env("CONTROLLER_PID", cluster.controllers[0].pid().to_string());
    let launch = launch.env(SCREENSHOTS, env::var_os(SCREENSHOTS).unwrap_or_default());
    let (process, began) = (launch.spawn(), Instant::now());
    while !process.has_exited() && began.elapsed() < SCRIPT_WITHIN {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    process.wait().await.exits(0);
}

/// `gate`, `web-1`, and `web-2` behind `gate`.
async fn small_fleet() -> Cluster {
    let (mut cluster, relay) = (Cluster::start(0).await, unused_address());
    let gate = cluster.agent("gate", &cluster.token(&[]).await).args(["--relay", &relay]);
    cluster.start_agent("gate", gate).await;
    cluster.add_host("web-1", &[("role", "web")]).await;
    let behind = cluster.agent("web-2", &cluster.token(&[("role", "web")]).await);
    cluster.start_agent("web-2", behind.without("--controller").args(["--controller", &relay])).await;
    cluster
}

#[tokio::test]
async fn a_browser_shows_every_page_by_keyboard_and_holds_users_to_their_rights() {
    let Some(python) = python() else { return };
    browse(python, "pages.py", &small_fleet().await).await;
}

#[tokio::test]
async fn a_browser_follows_cancels_and_retries_runs_and_their_output_stays_text() {
    let Some(python) = python() else { return };
    browse(python, "runs.py", &small_fleet().await).await;
}

#[tokio::test]
async fn a_browser_starts_runbooks_steers_runs_and_plays_recordings() {
    let Some(python) = python() else { return };
    browse(python, "work.py", &small_fleet().await).await;
}

#[tokio::test]
async fn a_browser_shows_stages_as_a_graph_with_their_waits_and_rollback() {
    let Some(python) = python() else { return };
    let mut cluster = small_fleet().await;
    cluster.add_host("gone", &[]).await;
    cluster.agents.last_mut().unwrap().stop().await;
    cluster.wait_for_host("gone", HostState::Offline).await;
    browse(python, "stages.py", &cluster).await;
}

#[tokio::test]
async fn a_browser_shows_a_playbooks_results_by_host_and_task_as_they_come() {
    let Some(python) = python() else { return };
    browse(python, "playbook.py", &crate::ansible::steps::start_for_dashboard().await).await;
}

#[tokio::test]
async fn login_signs_in_at_a_real_provider_by_browser_and_by_device() {
    let Some(python) = python_with_provider() else { return };
    browse(python, "login.py", &Cluster::start(1).await).await;
}

#[tokio::test]
async fn the_shared_dashboard_guards_every_route_and_ends_sessions() {
    let Some(python) = python_with_provider() else { return };
    browse(python, "sessions.py", &small_fleet().await).await;
}

#[tokio::test]
async fn a_team_signs_in_starts_a_runbook_and_approves_it_in_browsers() {
    let Some(python) = python_with_provider() else { return };
    browse(python, "team.py", &small_fleet().await).await;
}

#[tokio::test]
async fn a_browser_stays_usable_with_10000_enrolled_hosts() {
    // A caller without a certificate may send only so much on one connection.
    const EACH_CONNECTION: usize = 40;
    let Some(python) = python() else { return };
    let (cluster, mut spec) = (Cluster::start(0).await, TokenSpec::default());
    spec.uses = Some(0);
    let token: JoinToken = cluster.client.create_token(spec).await.unwrap().1.parse().unwrap();
    let enrol = async |first: usize| {
        let mut client = EnrolmentClient::new(dial(&cluster, Trust::Pinned(&token)).await);
        for number in first..first + EACH_CONNECTION {
            let request = v1::EnrolRequest {
                token_id: token.id.clone(),
                token_secret: token.secret.clone(),
                name: format!("node-{number:05}"),
                signing_request: PrivateKey::generate().unwrap().signing_request().unwrap().into(),
            };
            client.enrol(request).await.unwrap();
        }
    };
    stream::iter((0..10_000).step_by(EACH_CONNECTION)).for_each_concurrent(8, enrol).await;
    browse(python, "scale.py", &cluster).await;
}
