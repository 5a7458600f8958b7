//! What waited when its user was revoked never starts.

use leasehand_model::{EventKind, Role, RunState, UserSpec, Workflow};
use leasehand_tests::sim::{Call, SECOND};

use super::{cluster, seconds, work};

#[test]
fn no_waiting_run_starts_under_a_new_key_wherever_a_failover_falls() {
    for pause in 0..12 {
        let mut world = cluster(1, 1);
        let mut spec = UserSpec::default();
        spec.role = Role::Operator;
        world.call(Call::AddUser("ann".into(), spec.clone()));
        world.run("h0", work(30));
        for number in 0..60 {
            let mut workflow = Workflow::new("h0", work(1));
            workflow.name = format!("hers-{number}");
            workflow.delay = seconds(number % 2 * 40);
            world.send_as("ann", Call::Submit(Box::new(workflow), String::new()));
        }
        world.pass(2 * SECOND);
        world.call(Call::RevokeUser("ann".into()));
        world.send(Call::AddUser("ann".into(), spec));
        world.pass(pause);
        world.fail_over();
        world.pass(120 * SECOND);

        let ended = world.events(EventKind::RunFinished).filter_map(|event| event.run.clone());
        let hers = Vec::from_iter(ended.filter(|run| run.user == "ann"));
        assert_eq!(hers.len(), 60);
        assert!(hers.iter().all(|run| run.state == RunState::Failed && world.processes(run.id).is_empty()));
        world.assert_sound();
    }
}
