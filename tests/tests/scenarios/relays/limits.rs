//! What relays and controllers refuse, and how they say so.

use std::path::Path;

use futures::StreamExt;
use leasehand_controller::pki::Listener;
use leasehand_tests::harness::{Cluster, PATIENCE, in_time, unused_address, wait_for};
use leasehand_transport::relay::Refusal;
use leasehand_transport::{Credentials, DialError, Dialer, JoinToken, Trust};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::{add_relay, behind};

fn admin(cluster: &Cluster) -> Dialer {
    let admin = Credentials::load(Path::new(&cluster.profile())).unwrap();
    Dialer::new(Trust::Mutual(&admin)).unwrap().with_timeout(PATIENCE)
}

fn lines(count: usize) -> String {
    (0..count).map(|number| format!("LEASEHAND-RELAY 1 r{number}\n")).collect()
}

/// Dials `address` with `preamble` put before the handshake, a byte at a time.
async fn dial_after(cluster: &Cluster, preamble: &str, address: &str) -> Option<Refusal> {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (front, dialer) = (listener.local_addr().unwrap().to_string(), admin(cluster));
    let forward = async {
        let (mut near, mut far) = (listener.accept().await.unwrap().0, TcpStream::connect(address).await.unwrap());
        far.set_nodelay(true).unwrap();
        for byte in preamble.bytes() {
            far.write_all(&[byte]).await.unwrap();
        }
        let _ = tokio::io::copy_bidirectional(&mut near, &mut far).await;
        std::future::pending().await
    };
    tokio::select! {
        () = forward => unreachable!(),
        dialled = dialer.connect(&front) => match dialled {
            Ok(_) => None,
            Err(DialError::Relay { refusal, .. }) => Some(refusal),
            Err(other) => panic!("{other} after {preamble:?}"),
        },
    }
}

#[tokio::test]
async fn bad_long_looping_and_slow_paths_are_refused_with_the_reason() {
    let mut cluster = Cluster::start(0).await;
    let controller = cluster.addresses[0].clone();
    let relay = add_relay(&mut cluster, "relay", &controller).await;
    let mut slow = TcpStream::connect(&relay).await.unwrap();
    slow.write_all(b"LEASEHAND-RE").await.unwrap();

    for (address, room) in [(&controller, 8), (&relay, 7)] {
        for (preamble, expected) in [
            (lines(room), None),
            (format!("LEASEHAND-RELAY 1 {}\n", "n".repeat(253)), None),
            (lines(room + 1), Some(Refusal::TooFar)),
            (lines(2) + &lines(1), Some(Refusal::Loop)),
            ("LEASEHAND-RELAY 2 r1\n".into(), Some(Refusal::Unreadable)),
            ("LEASEHAND-RELAY 1 \x1b[2J\n".into(), Some(Refusal::Unreadable)),
            ("LEASEHAND-RELAY 1 r1 127.0.0.1:1\n".into(), Some(Refusal::Unreadable)),
            ("L".repeat(400), Some(Refusal::Unreadable)),
        ] {
            assert_eq!(dial_after(&cluster, &preamble, address).await, expected, "{preamble:?} at {address}");
        }
    }
    assert_eq!(dial_after(&cluster, "LEASEHAND-RELAY 1 relay\n", &relay).await, Some(Refusal::Loop));

    let mut answer = Vec::new();
    in_time("a slow caller to be dropped", slow.read_to_end(&mut answer)).await.unwrap();
    assert_eq!(answer, Refusal::Slow.alert());
}

#[tokio::test]
async fn a_relay_never_attaches_through_itself() {
    let mut cluster = Cluster::start(0).await;
    let (own, controller) = (unused_address(), cluster.addresses[0].clone());
    let launch = behind(&cluster, "relay", &format!("{own},{controller}")).await.args(["--relay", &own]);
    cluster.start_agent("relay", launch).await;
    cluster.controllers[0].kill();
    cluster.agents[0].process().wait_to_print("the relays form a loop").await;
}

#[tokio::test]
async fn the_controller_is_verified_through_a_relay() {
    let (mut ours, theirs) = tokio::join!(Cluster::start(0), Cluster::start(0));
    let controller = ours.addresses[0].clone();
    let relay = add_relay(&mut ours, "relay", &controller).await;
    admin(&ours).connect(&relay).await.unwrap();
    let token: JoinToken = theirs.token(&[]).await.parse().unwrap();
    for stranger in [admin(&theirs), Dialer::new(Trust::Pinned(&token)).unwrap().with_timeout(PATIENCE)] {
        assert!(matches!(stranger.connect(&relay).await, Err(DialError::WrongCa { .. })));
    }

    // A host's certificate is from the right CA, but is not a controller's.
    ours.controllers[0].kill();
    let host = Credentials::load(Path::new(&ours.agent_dir("relay"))).unwrap();
    let mut incoming = Box::pin(Listener::bind(&controller, &host).unwrap().incoming());
    let dialer = admin(&ours);
    tokio::select! {
        _ = incoming.next() => panic!("a host was taken for a controller"),
        dialled = dialer.connect(&relay) => {
            let error = dialled.unwrap_err().to_string();
            assert!(error.contains("invalid peer certificate"), "{error}");
        }
    }
}

#[tokio::test]
async fn a_relay_raises_its_own_limit_on_files_and_refuses_callers_past_its_share() {
    let mut cluster = Cluster::start(0).await;
    let address = unused_address();
    let launch = behind(&cluster, "relay", &cluster.addresses[0]).await.args(["--relay", &address]);
    cluster.start_agent("relay", launch.through(["prlimit", "--nofile=40:128"])).await;
    let (dialer, mut held) = (admin(&cluster), Vec::new());
    for _ in 0..128 / 4 {
        held.push(dialer.connect(&address).await.unwrap());
    }
    assert!(dialer.connect(&address).await.is_err());
    cluster.agents[0].process().wait_to_print("carries all the connections that it may").await;
    assert_eq!(cluster.execute("relay", cluster.shell("ulimit -n")).await.stdout(), "40\n");
    held.pop();
    wait_for("room at the relay", async || dialer.connect(&address).await.ok()).await;
}

#[tokio::test]
async fn a_busy_port_stops_the_agent_before_it_spends_its_token() {
    let cluster = Cluster::start(0).await;
    let launch = behind(&cluster, "relay", &cluster.addresses[0]).await.args(["--relay", &cluster.addresses[0]]);
    launch.run().await.exits(1).says("--relay: cannot listen on").says("in use");
    assert!(cluster.client.hosts("").await.unwrap().is_empty());
}
