//! Enrolment, renewal, and finding a controller.

use std::fs;
use std::process::Command;
use std::time::Duration;

use leasehand_proto::v1::gateway_message::Body;
use leasehand_proto::v1::{Addresses, GatewayMessage};
use leasehand_transport::{Credentials, JoinToken};

use crate::gateway::Gateway;
use crate::rig::{AGENT, Rig, eventually};

async fn last_words(mut command: Command) -> String {
    let output = tokio::task::spawn_blocking(move || command.output().unwrap()).await.unwrap();
    assert_eq!(output.status.code(), Some(1));
    String::from_utf8(output.stderr).unwrap()
}

#[tokio::test]
async fn an_agent_that_cannot_enrol_exits_with_the_cause() {
    let rig = Rig::new().await;
    for (token, expected) in [
        (JoinToken::generate(&rig.gateway.token.ca).to_string(), "refused to enrol web-1: the token is spent"),
        (Gateway::start().await.token.to_string(), "wrong CA"),
        ("lh1_abc".into(), "cut short"),
        (String::new(), "pass --token"),
    ] {
        let mut command = rig.agent_command(AGENT);
        command.env("LEASEHAND_TOKEN", token);
        let message = last_words(command).await;
        assert!(message.contains(expected), "{message}");
    }
}

#[tokio::test]
async fn a_directory_that_is_in_use_or_newer_is_refused() {
    let mut rig = Rig::attached(&[]).await;
    assert!(last_words(rig.agent_command(AGENT)).await.contains("another agent is using"));
    rig.stop_agent(rustix::process::Signal::INT);
    fs::write(rig.path("state/agent.toml"), "format = 2").unwrap();
    assert!(last_words(rig.agent_command(AGENT)).await.contains("has format 2"));
}

#[tokio::test]
async fn a_later_start_needs_only_its_directory_and_brings_the_receipt() {
    let mut rig = Rig::attached(&[]).await;
    eventually("the receipt", || rig.path("state/receipt").exists()).await;
    fs::write(rig.path("agent.toml"), "slots = 3\n").unwrap();
    let mut command = rig.agent_command(AGENT);
    command
        .env_remove("LEASEHAND_TOKEN")
        .env_remove("LEASEHAND_CONTROLLER")
        .arg("--config")
        .arg(rig.path("agent.toml"));
    let hello = rig.start_agent(&mut command).await;
    assert_eq!((hello.slots, &*hello.facts["boot_id"], &*hello.facts["arch"]), (3, "first", std::env::consts::ARCH));
    let state = rig.gateway.state();
    assert_eq!((state.enrolments, &state.attaches[1].receipt[..]), (1, &b"receipt"[..]));
}

#[tokio::test]
async fn a_controller_that_never_answers_does_not_keep_the_agent_from_another() {
    let frozen = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let mut rig = Rig::new().await;
    let both = format!("{},{}", frozen.local_addr().unwrap(), rig.gateway.address);
    rig.start_agent(rig.agent_command(AGENT).args(["--controller", &both])).await;
    let link = rig.gateway.state().link.take().unwrap();
    link.send(Err(tonic::Status::unavailable("moving"))).await.unwrap();
    assert_eq!(rig.run(rig.program(&["true"])).await.exit_code, Some(0));
    assert_eq!(rig.gateway.state().attaches.len(), 2);
}

#[tokio::test]
async fn no_controller_can_put_off_the_next_dial_for_longer_than_the_lease() {
    let mut rig = Rig::new().await;
    rig.gateway.state().lease = Duration::from_secs(4);
    rig.restart_agent().await;
    let link = rig.gateway.state().link.take().unwrap();
    link.send(Ok(GatewayMessage { redial_ms: u32::MAX, ..Default::default() })).await.unwrap();
    link.send(Err(tonic::Status::unavailable("moving"))).await.unwrap();
    assert_eq!(rig.run(rig.program(&["true"])).await.exit_code, Some(0));
}

#[tokio::test]
async fn a_relay_dials_again_without_the_pause() {
    let mut rig = Rig::new().await;
    rig.gateway.state().lease = Duration::from_secs(86_400);
    // A relay needs a fixed port, so it gets a loopback address that is this process's alone.
    let own = std::net::Ipv4Addr::from_bits(0x7f80_0000 | std::process::id());
    rig.start_agent(rig.agent_command(AGENT).args(["--relay", &format!("{own}:7411")])).await;
    let link = rig.gateway.state().link.take().unwrap();
    link.send(Ok(GatewayMessage { redial_ms: u32::MAX, ..Default::default() })).await.unwrap();
    link.send(Err(tonic::Status::unavailable("moving"))).await.unwrap();
    rig.gateway.until("the second attach", |state| (state.attaches.len() == 2).then_some(())).await;
}

#[tokio::test]
async fn the_certificate_is_renewed_and_saved_while_the_link_stays_up() {
    let mut rig = Rig::new().await;
    rig.gateway.state().renew_in_ms = Some(500);
    rig.restart_agent().await;
    rig.gateway.until("a renewal", |state| (state.renewals > 0).then_some(())).await;
    let issued = rig.gateway.state().last_certificate.clone();
    eventually("the new certificate", || fs::read_to_string(rig.path("state/cert.pem")).unwrap() == issued).await;
    assert_eq!(rig.gateway.state().attaches.len(), 1);
}

#[tokio::test]
async fn a_token_is_used_again_only_once_the_host_has_been_removed() {
    let mut rig = Rig::attached(&[]).await;
    rig.restart_agent().await;
    assert_eq!(rig.gateway.state().enrolments, 1);
    rig.gateway.state().removed = true;
    rig.restart_agent().await;
    assert_eq!(rig.gateway.state().enrolments, 2);
}

#[tokio::test]
async fn controllers_that_leave_the_list_are_remembered_up_to_a_limit() {
    let rig = Rig::attached(&[]).await;
    let address = |number: u16| format!("ctl-{number}.invalid:7410");
    for number in 1..=12 {
        let controllers = vec![rig.gateway.address.clone(), address(number)];
        rig.gateway.send(Body::Learn(Addresses { controllers })).await;
    }
    let expected: Vec<_> = [rig.gateway.address.clone()].into_iter().chain((4..=12).rev().map(address)).collect();
    let saved = || Credentials::load(&rig.path("state")).unwrap().controllers;
    eventually("the current addresses and eight former ones", || saved() == expected).await;
}
