//! The people, policies and runbooks of the stories about who may run what.

use leasehand_model::{Approvers, HostChange, Invocation, Policy, Role, RunId, Runbook, UserSpec, Workflow};
use leasehand_tests::sim::{Answer, Call, SECOND, World};

/// A cluster in which `ann` and `bob` are viewers in `sre`, `cal` is a viewer in `on-call`, and `opa` is an operator in `sre`.
pub fn team(hosts: usize) -> World {
    let mut world = crate::cluster(hosts, 2);
    for (name, role, group) in [
        ("ann", Role::Viewer, "sre"),
        ("bob", Role::Viewer, "sre"),
        ("cal", Role::Viewer, "on-call"),
        ("opa", Role::Operator, "sre"),
    ] {
        let mut spec = UserSpec::default();
        (spec.role, spec.groups) = (role, vec![group.into()]);
        done(&mut world, "admin", Call::AddUser(name.into(), spec));
    }
    world
}

pub fn by_sre() -> Approvers {
    let mut approvers = Approvers::default();
    (approvers.by, approvers.timeout) = (vec!["group/sre".into()], Some(crate::seconds(300)));
    approvers
}

/// It covers `env=prod`.
pub fn policy(approvers: Approvers, except: &[&str]) -> Call {
    let mut policy = Policy::default();
    (policy.name, policy.hosts, policy.approve) = ("prod".into(), "env=prod".into(), Some(approvers));
    policy.except = except.iter().map(|entry| entry.to_string()).collect();
    Call::PutPolicy(Box::new(policy))
}

pub fn label(world: &mut World, host: &str, env: &str) {
    let change = HostChange::Label { set: [("env".into(), env.into())].into(), remove: Vec::new() };
    done(world, "admin", Call::ChangeHost(host.parse().unwrap(), change));
}

/// `restart`, which `on-call` may start. Its runs are named by the input `name`.
pub fn runbook(mut workflow: Workflow, approve: Option<Approvers>) -> Runbook {
    let (mut runbook, mut name) = (Runbook::default(), leasehand_model::Input::default());
    (name.name, name.default) = ("name".into(), Some("\"unnamed\"".into()));
    workflow.all_steps_mut().for_each(|step| *step = crate::without_last_word(step.clone()));
    (workflow.name, workflow.templates, workflow.declared_inputs) = ("{{ inputs.name }}".into(), true, vec![name]);
    (runbook.name, runbook.callers) = ("restart".into(), vec!["group/on-call".into()]);
    (runbook.workflow, runbook.approve) = (workflow, approve);
    runbook
}

pub fn start(world: &World, version: Option<u32>) -> Call {
    let mut invocation = Invocation::new("restart");
    invocation.inputs.insert("name".into(), format!("start-{}", world.now()));
    invocation.version = version;
    Call::Start(Box::new(invocation))
}

#[track_caller]
pub fn done(world: &mut World, user: &'static str, call: Call) {
    assert_eq!(world.call_as(user, call), Answer::Done);
    world.pass(SECOND / 5);
}

#[track_caller]
pub fn submitted(world: &mut World, user: &'static str, call: Call) -> RunId {
    let answer = world.call_as(user, call);
    let Answer::Submitted(run) = answer else { panic!("{answer:?}") };
    world.pass(SECOND / 5);
    run
}

#[track_caller]
pub fn refused(world: &mut World, user: &'static str, call: Call, words: &str) {
    let answer = world.call_as(user, call);
    assert!(matches!(&answer, Answer::Refused(refusal) if refusal.message.contains(words)), "{answer:?}");
}
