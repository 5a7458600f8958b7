//! The generated gRPC clients, each with the protocol's message limit and the caller's trace context.

use leasehand_proto::{MAX_ANSWER_BYTES, v1};
use opentelemetry::trace::TraceContextExt;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Channel;
use tonic::{Request, Status};
use tracing_opentelemetry::OpenTelemetrySpanExt;

type Traced = InterceptedService<Channel, fn(Request<()>) -> Result<Request<()>, Status>>;

macro_rules! stubs {
    ($($name:ident: $module:ident::$client:ident),* $(,)?) => {$(
        pub(crate) fn $name(channel: Channel) -> v1::$module::$client<Traced> {
            v1::$module::$client::new(Traced::new(channel, add_trace_context)).max_decoding_message_size(MAX_ANSWER_BYTES)
        }
    )*};
}

stubs! {
    approvals: approvals_client::ApprovalsClient,
    artifacts: artifacts_client::ArtifactsClient,
    budgets: budgets_client::BudgetsClient,
    cluster: cluster_client::ClusterClient,
    config: config_client::ConfigClient,
    enrolment: enrolment_client::EnrolmentClient,
    events: events_client::EventsClient,
    fleet: fleet_client::FleetClient,
    issuers: issuers_client::IssuersClient,
    logins: logins_client::LoginsClient,
    policies: policies_client::PoliciesClient,
    notifiers: notifiers_client::NotifiersClient,
    rules: rules_client::RulesClient,
    runbooks: runbooks_client::RunbooksClient,
    runs: runs_client::RunsClient,
    schedules: schedules_client::SchedulesClient,
    secrets: secrets_client::SecretsClient,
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

/// Names the caller's current span: that of `tracing`, or else that of OpenTelemetry itself.
fn add_trace_context(mut request: Request<()>) -> Result<Request<()>, Status> {
    let contexts = [tracing::Span::current().context(), opentelemetry::Context::current()];
    let mut spans = contexts.iter().map(|context| context.span().span_context().clone());
    if let Some(span) = spans.find(|span| span.is_valid()) {
        let parent = format!("00-{}-{}-{:02x}", span.trace_id(), span.span_id(), u8::from(span.is_sampled()));
        for (name, text) in [("traceparent", parent), ("tracestate", span.trace_state().header())] {
            if let Some(value) = text.parse().ok().filter(|_| !text.is_empty()) {
                request.metadata_mut().insert(name, value);
            }
        }
    }
    Ok(request)
}
