//! The one table that says who may make each call, and which controller answers it. What is not here is denied.

use leasehand_model::Role::{self, Admin, Operator, Viewer};

use self::Answerer::{Any, Leader};
use self::Callers::{Anonymous, Certified, Clients, Controllers, Hosts, Keepers, Users, UsersAndPlays};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Callers {
    /// The request carries its own proof, which the handler checks.
    Anonymous,
    /// Any host, user or controller.
    Certified,
    /// Users with this role or a higher one.
    Users(Role),
    /// The same, and running playbooks, which the handler holds to their own runs.
    UsersAndPlays(Role),
    /// Admins, and whoever holds a controller's directory, which is the way back in when every admin's key is lost.
    Keepers,
    /// Any user, and whoever holds a controller's directory.
    Clients,
    Hosts,
    Controllers,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Answerer {
    /// The controller that was called.
    Any,
    /// The leader, to which the others forward the call.
    Leader,
}

pub fn rule(path: &str) -> Option<(Callers, Answerer)> {
    Some(match path {
        "/leasehand.v1.Runs/Submit" => (Users(Operator), Leader),
        "/leasehand.v1.Runs/Plan" => (Users(Operator), Leader),
        "/leasehand.v1.Runs/SetPaused" => (Users(Operator), Leader),
        // A viewer may make these three only about runs of runbooks, which their handlers see to.
        "/leasehand.v1.Runs/Retry" => (Users(Viewer), Leader),
        "/leasehand.v1.Runs/RollBack" => (Users(Viewer), Leader),
        "/leasehand.v1.Runs/Cancel" => (Users(Viewer), Leader),
        "/leasehand.v1.Runs/Upload" => (Users(Operator), Any),
        "/leasehand.v1.Runs/FindMissing" => (Users(Operator), Any),
        "/leasehand.v1.Runs/GetRun" => (Users(Viewer), Leader),
        "/leasehand.v1.Runs/GetWorkflow" => (Users(Viewer), Any),
        "/leasehand.v1.Runs/ListRuns" => (Users(Viewer), Leader),
        "/leasehand.v1.Runs/Explain" => (Users(Viewer), Leader),
        "/leasehand.v1.Runs/ListLocks" => (Users(Viewer), Leader),
        "/leasehand.v1.Runs/Follow" => (Users(Viewer), Any),
        "/leasehand.v1.Runs/ReadOutput" => (Users(Viewer), Any),
        "/leasehand.v1.Runs/DeleteOutput" => (Users(Admin), Any),
        "/leasehand.v1.Ssh/Open" => (UsersAndPlays(Operator), Any),
        "/leasehand.v1.Ssh/ReadRecording" => (Users(Viewer), Any),
        "/leasehand.v1.Artifacts/ListArtifacts" => (Users(Viewer), Any),
        "/leasehand.v1.Artifacts/ReadArtifact" => (Users(Viewer), Any),
        "/leasehand.v1.Events/ReadEvents" => (Users(Viewer), Any),
        "/leasehand.v1.Events/Emit" => (Users(Operator), Leader),
        "/leasehand.v1.Rules/PutRule" => (Users(Operator), Leader),
        "/leasehand.v1.Rules/ChangeRule" => (Users(Operator), Leader),
        "/leasehand.v1.Rules/TestRules" => (Users(Operator), Leader),
        "/leasehand.v1.Rules/ListRules" => (Users(Viewer), Leader),
        "/leasehand.v1.Fleet/ListHosts" => (UsersAndPlays(Viewer), Leader),
        "/leasehand.v1.Fleet/ChangeHosts" => (Users(Admin), Leader),
        "/leasehand.v1.Tokens/CreateToken" => (Users(Admin), Leader),
        "/leasehand.v1.Tokens/ListTokens" => (Users(Admin), Leader),
        "/leasehand.v1.Tokens/RevokeToken" => (Users(Admin), Leader),
        "/leasehand.v1.Users/AddUser" => (Keepers, Leader),
        "/leasehand.v1.Users/RekeyUser" => (Keepers, Leader),
        "/leasehand.v1.Users/ListUsers" => (Users(Admin), Leader),
        "/leasehand.v1.Users/RevokeUser" => (Users(Admin), Leader),
        "/leasehand.v1.Users/ReinstateUser" => (Users(Admin), Leader),
        "/leasehand.v1.Users/WhoAmI" => (Users(Viewer), Any),
        "/leasehand.v1.Users/LogOut" => (Users(Viewer), Leader),
        "/leasehand.v1.Issuers/PutIssuer" => (Users(Admin), Leader),
        "/leasehand.v1.Issuers/ListIssuers" => (Users(Viewer), Leader),
        "/leasehand.v1.Issuers/RemoveIssuer" => (Users(Admin), Leader),
        "/leasehand.v1.Logins/GetProvider" => (Anonymous, Any),
        "/leasehand.v1.Logins/LogIn" => (Anonymous, Leader),
        "/leasehand.v1.Secrets/SetSecret" => (Users(Admin), Leader),
        "/leasehand.v1.Secrets/ListSecrets" => (Users(Admin), Leader),
        "/leasehand.v1.Secrets/RemoveSecret" => (Users(Admin), Leader),
        "/leasehand.v1.Notifiers/PutNotifier" => (Users(Admin), Leader),
        "/leasehand.v1.Notifiers/ListNotifiers" => (Users(Viewer), Leader),
        "/leasehand.v1.Notifiers/RemoveNotifier" => (Users(Admin), Leader),
        "/leasehand.v1.Notifiers/TestNotifier" => (Users(Admin), Leader),
        "/leasehand.v1.Budgets/SetBudget" => (Users(Admin), Leader),
        "/leasehand.v1.Budgets/ListBudgets" => (Users(Viewer), Leader),
        "/leasehand.v1.Budgets/RemoveBudget" => (Users(Admin), Leader),
        "/leasehand.v1.Budgets/ReleaseHost" => (Users(Admin), Leader),
        "/leasehand.v1.Schedules/PutSchedule" => (Users(Operator), Leader),
        "/leasehand.v1.Schedules/ChangeSchedule" => (Users(Operator), Leader),
        "/leasehand.v1.Schedules/RunSchedule" => (Users(Operator), Leader),
        "/leasehand.v1.Schedules/ListSchedules" => (Users(Viewer), Leader),
        "/leasehand.v1.Runbooks/PutRunbook" => (Users(Operator), Leader),
        "/leasehand.v1.Runbooks/RemoveRunbook" => (Users(Operator), Leader),
        "/leasehand.v1.Runbooks/ListRunbooks" => (Users(Viewer), Leader),
        "/leasehand.v1.Runbooks/StartRunbook" => (Users(Viewer), Leader),
        "/leasehand.v1.Runbooks/PlanRunbook" => (Users(Viewer), Leader),
        "/leasehand.v1.Approvals/ListApprovals" => (Users(Viewer), Leader),
        "/leasehand.v1.Approvals/ReviewRun" => (Users(Viewer), Leader),
        "/leasehand.v1.Approvals/ReadUpload" => (Users(Viewer), Leader),
        "/leasehand.v1.Approvals/Decide" => (Users(Viewer), Leader),
        "/leasehand.v1.Policies/PutPolicy" => (Users(Admin), Leader),
        "/leasehand.v1.Policies/RemovePolicy" => (Users(Admin), Leader),
        "/leasehand.v1.Policies/ListPolicies" => (Users(Viewer), Leader),
        "/leasehand.v1.Config/ExportUpload" => (Users(Operator), Any),
        "/leasehand.v1.Config/CheckDefinition" => (Users(Operator), Leader),
        "/leasehand.v1.Cluster/GetStatus" => (Users(Viewer), Any),
        "/leasehand.v1.Cluster/RequireFeatures" => (Clients, Leader),
        "/leasehand.v1.Cluster/Backup" => (Users(Admin), Any),
        "/leasehand.v1.Enrolment/Enrol" => (Anonymous, Leader),
        "/leasehand.v1.Enrolment/Renew" => (Anonymous, Any),
        "/leasehand.v1.Agents/Link" => (Hosts, Any),
        "/leasehand.v1.Agents/Emit" => (Hosts, Leader),
        "/leasehand.v1.Agents/PutOutput" => (Hosts, Any),
        "/leasehand.v1.Agents/PipeOutput" => (Hosts, Any),
        "/leasehand.v1.Agents/AnswerRead" => (Hosts, Any),
        "/leasehand.v1.Agents/Download" => (Hosts, Any),
        "/leasehand.v1.Agents/SaveArtifact" => (Hosts, Any),
        "/leasehand.v1.Agents/Converse" => (Hosts, Any),
        "/leasehand.v1.Agents/CertifyPlay" => (Hosts, Leader),
        "/leasehand.v1.Peers/Link" => (Controllers, Any),
        "/leasehand.v1.Peers/ReadSpool" => (Controllers, Any),
        "/leasehand.v1.Peers/EmitWebhook" => (Controllers, Any),
        "/leasehand.v1.Peers/SubmitSsh" => (Controllers, Any),
        "/leasehand.v1.Peers/AbandonSsh" => (Controllers, Any),
        "/leasehand.v1.Peers/Audit" => (Controllers, Any),
        "/leasehand.v1.Peers/RecordArtifact" => (Controllers, Any),
        "/leasehand.v1.Peers/Converse" => (Controllers, Any),
        "/grpc.health.v1.Health/Check" => (Certified, Any),
        "/grpc.health.v1.Health/Watch" => (Certified, Any),
        "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo" => (Certified, Any),
        "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo" => (Certified, Any),
        _ => return None,
    })
}
