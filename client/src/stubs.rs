//! The generated gRPC clients, each with the protocol's message limit.

use leasehand_proto::{MAX_MESSAGE_BYTES, v1};
use tonic::transport::Channel;

macro_rules! stubs {
    ($($name:ident: $module:ident::$client:ident),* $(,)?) => {$(
        pub(crate) fn $name(channel: Channel) -> v1::$module::$client<Channel> {
            v1::$module::$client::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES)
        }
    )*};
}

stubs! {
    cluster: cluster_client::ClusterClient,
    enrolment: enrolment_client::EnrolmentClient,
    events: events_client::EventsClient,
    fleet: fleet_client::FleetClient,
    rules: rules_client::RulesClient,
    runs: runs_client::RunsClient,
    schedules: schedules_client::SchedulesClient,
    ssh: ssh_client::SshClient,
    tokens: tokens_client::TokensClient,
    users: users_client::UsersClient,
}

/// Names one RPC, as a function of a channel and a request.
macro_rules! rpc {
    ($service:ident . $method:ident) => {
        |channel, request| async move { $crate::stubs::$service(channel).$method(request).await }
    };
}

pub(crate) use rpc;
