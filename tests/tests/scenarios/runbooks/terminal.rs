//! On a terminal, `start` asks for what is missing.

use leasehand_tests::harness::Cluster;

use super::define;
use crate::users::{add, by};

const RESTART: &str = "\
name: restart
callers: [user/bob]
workflow:
  hosts: '{{ inputs.host }}'
  inputs:
    host: {type: host, within: h1, description: where it hangs}
    service: {choices: [nginx, app]}
    wait: {type: number, min: 1, default: 5}
  steps: [{run: [echo, restarted, '{{ inputs.service }}', '{{ inputs.wait }}']}]";

#[tokio::test]
async fn a_person_is_asked_for_missing_inputs_until_they_are_right_and_a_script_is_refused() {
    let cluster = Cluster::start(2).await;
    let bob = add(&cluster, "bob", "--role viewer --own-runs").await;
    define(&cluster, "runbook", RESTART).await;
    by(&cluster, &bob, "start restart").run().await.exits(2).says("host");
    by(&cluster, &bob, "start restart --yes").on_terminal().run().await.exits(2);
    by(&cluster, &bob, "start restart --input service=sshd").on_terminal().run().await.exits(2);
    by(&cluster, &bob, "start restart --input host=h1 --input service=app").on_terminal().run().await.exits(0);

    let mut asking = by(&cluster, &bob, "start restart").on_terminal().spawn();
    asking.wait_to_print("host (a host within h1): ").await;
    // The second host is not within the limit, which only the controller can tell.
    asking.send(b"h2\nsshd\napp\n\nh1\n");
    let screen = asking.wait().await.exits(0).stdout;
    for (text, times) in [("where it hangs", 2), ("service (nginx, app): ", 2), ("[5]: ", 1), ("restarted app 5", 1)] {
        assert_eq!(screen.matches(text).count(), times, "{text:?} in {screen}");
    }

    let mut interrupted = by(&cluster, &bob, "start restart").on_terminal().spawn();
    interrupted.wait_to_print("host (a host within h1): ").await;
    interrupted.send(b"\x03");
    assert!(interrupted.wait().await.exits(2).stdout.contains("nothing ran"));
}
