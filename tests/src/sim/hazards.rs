//! The part of a random history that tests containment: users, secrets, labels and rights that change under running
//! work, large values, hostile templates, poisoned steps, and work that only newer builds know.

use fastrand::Rng;
use leasehand_model::{HostChange, Role, UserSpec, Workflow};
use serde_json::json;

use super::poison::{OVERSIZED, PANICS};
use super::versions::FEATURE;
use super::{Call, Ms, Program, SECOND, World};

/// A user who is limited to the hosts with this label.
const LIMITED: &str = "ann";
const LABEL: (&str, &str) = ("team", "a");
const SECRET: &str = "key";

/// Each was the end of the first release's leader, or takes all the work that a template may.
const HOSTILE_TEMPLATES: [&str; 5] = [
    "{% for k in [1] %}{% with v = k %}{% if v %}{% break %}{% endif %}{% endwith %}{% endfor %}",
    "{% set n = namespace(v=[]) %}{% for i in range(999) %}{% set n.v = [n.v] %}{% endfor %}{{ n.v }}",
    "{{ 'x' * 999999999999 }}",
    "{{ 'x' is search('(x{1000}){1000}') }}",
    "{{ '{:999999999999}'.format(1) }}",
];

pub(super) fn plan(world: &mut World, rng: &mut Rng, within: Ms) {
    if rng.bool() {
        return;
    }
    world.send(add_user(Role::Operator));
    world.send(Call::SetSecret(SECRET.into(), vec![LIMITED.into(), leasehand_model::leader::FOUNDER.into()]));
    for host in 0..world.ctx.setup.hosts {
        world.send(label(host, true));
    }
    for serial in 0..rng.usize(3..10) {
        let mut own = rng.fork();
        world.later(rng.u64(SECOND..within), move |world| act(world, &mut own, serial));
    }
    for index in world.ctx.setup.older_controllers.clone() {
        world.later(rng.u64(..within), move |world| world.upgrade_controller(index, SECOND));
    }
}

fn act(world: &mut World, rng: &mut Rng, serial: usize) {
    let host = rng.usize(..world.ctx.setup.hosts);
    let target = if rng.bool() { "all".to_owned() } else { format!("h{host}") };
    let mut workflow = Workflow::new(target, Program::lasting(rng.u64(..20 * SECOND)).step());
    workflow.name = format!("hazard-{serial}");
    let step = &mut workflow.steps[0];
    step.any = rng.u8(..4) == 0;
    match rng.u8(..20) {
        0..=9 => {
            step.secrets.insert("VALUE".into(), SECRET.into());
            world.send_as(LIMITED, Call::Submit(Box::new(workflow), String::new()));
            return take_away(world, rng, host);
        }
        10..=12 => step.requires.push(FEATURE.into()),
        13 => workflow.requires.push([FEATURE, "from the future"][rng.usize(..2)].into()),
        _ => {
            make_hostile(&mut workflow, rng);
            world.ctx.history.hostile.insert(workflow.name.clone());
        }
    }
    world.send(Call::Submit(Box::new(workflow), String::new()));
}

/// Takes away something that the start order of a job needs, soon after its start, and gives it back later.
fn take_away(world: &mut World, rng: &mut Rng, host: usize) {
    let (take, give) = match rng.u8(..5) {
        0 => (Call::RemoveSecret(SECRET.into()), Call::SetSecret(SECRET.into(), vec![LIMITED.into()])),
        1 => (label(host, false), label(host, true)),
        2 => (add_user(Role::Viewer), add_user(Role::Operator)),
        3 => (Call::RekeyUser(LIMITED.into()), Call::RekeyUser(LIMITED.into())),
        _ => (Call::RevokeUser(LIMITED.into()), add_user(Role::Operator)),
    };
    let soon = rng.u64(..3 * SECOND);
    world.later(soon, move |world| _ = world.send(take));
    world.later(soon + rng.u64(..20 * SECOND), move |world| _ = world.send(give));
}

fn make_hostile(workflow: &mut Workflow, rng: &mut Rng) {
    let mut step = Program::lasting(rng.u64(..SECOND)).step();
    match rng.u8(..8) {
        0 => step.items = vec![json!("x".repeat(rng.usize(60_000..1_000_000))).to_string()],
        1..=3 => {
            // With templates on, no step may hold the simulated program's hostile text.
            workflow.templates = true;
            workflow.steps.clear();
            step = leasehand_model::Step::exec(["work", "0", "0", "0", "", "false"]);
            step.cwd = format!("/{{{{ run.id }}}}{}", HOSTILE_TEMPLATES[rng.usize(..HOSTILE_TEMPLATES.len())]);
        }
        _ => step.id = [PANICS, OVERSIZED][rng.usize(..2)].into(),
    }
    match rng.u8(..3) {
        0 if !workflow.steps.is_empty() => workflow.always.push(step),
        1 => workflow.steps.insert(0, step),
        _ => workflow.steps.push(step),
    }
}

fn add_user(role: Role) -> Call {
    let mut spec = UserSpec::default();
    spec.role = role;
    spec.hosts = format!("{}={}", LABEL.0, LABEL.1);
    Call::AddUser(LIMITED.into(), spec)
}

fn label(host: usize, is_set: bool) -> Call {
    let change = match is_set {
        true => HostChange::Label { set: [(LABEL.0.into(), LABEL.1.into())].into(), remove: Vec::new() },
        false => HostChange::Label { set: Default::default(), remove: vec![LABEL.0.into()] },
    };
    Call::ChangeHost(format!("h{host}").parse().expect("the name is valid"), change)
}
