//! Callers without a certificate can hold little of a controller, and cannot keep hosts from enrolling.

use futures::{StreamExt, stream};
use leasehand_proto::v1::{self, enrolment_client::EnrolmentClient};
use leasehand_tests::harness::{Cluster, procfs, wait_until};
use leasehand_transport::{JoinToken, Trust};

use crate::access::dial;

#[tokio::test]
async fn idle_callers_hold_half_the_descriptors_at_most_and_a_host_still_enrols() {
    let mut cluster = Cluster::start(0).await;
    let controller = &mut cluster.controllers[0];
    controller.launch = controller.launch.clone().through(["prlimit", "--nofile=32:160"]);
    controller.restart();
    cluster.leader().await;
    let token: JoinToken = cluster.token(&[]).await.parse().unwrap();
    let open = || procfs::descriptors(cluster.controllers[0].pid()).unwrap();
    let before = open();
    let _idle: Vec<_> = stream::iter(0..200).then(|_| dial(&cluster, Trust::Pinned(&token))).collect().await;
    wait_until("the surplus to be closed", || open() <= before + 160 / 2 + 4).await;
    cluster.add_host("h1", &[]).await;
    assert!(!cluster.controllers[0].process().stderr().contains("cannot accept"));
}

#[tokio::test]
async fn a_caller_is_cut_off_once_it_has_sent_32_kib() {
    let cluster = Cluster::start(0).await;
    let token: JoinToken = cluster.token(&[]).await.parse().unwrap();
    let mut client = EnrolmentClient::new(dial(&cluster, Trust::Pinned(&token)).await);
    let request = v1::RenewRequest { name: "h1".into(), user: false, signing_request: vec![0; 15_000].into() };
    let mut answered = Vec::new();
    for _ in 0..3 {
        answered.push(client.renew(request.clone()).await.unwrap_err().code() == tonic::Code::Unauthenticated);
    }
    assert_eq!(answered, [true, true, false]);
}
