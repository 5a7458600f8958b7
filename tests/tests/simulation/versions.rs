//! Work that requires a feature, in a cluster of mixed versions.

use leasehand_model::{FileSync, JobState, RunState, Schedule, Step, Workflow};
use leasehand_tests::sim::{Answer, Call, FEATURE, Program, SECOND, Setup, World};

use crate::{seconds, states, work};

fn new_work() -> Step {
    let mut step = work(1);
    step.requires.push(FEATURE.into());
    step
}

#[test]
fn a_job_fails_on_an_older_agent_with_the_advice_to_upgrade_and_any_host_means_a_newer_one() {
    let mut world = World::new(Setup { older_hosts: vec![0, 1], ..Setup::default() });
    let each = world.run("all", new_work());
    world.until_ended(each);
    assert_eq!(states(&world, each), [JobState::Failed, JobState::Failed, JobState::Succeeded]);
    let advice = "the agent of h0 does not know the feature \"simulated\", which this work requires; upgrade it";
    assert_eq!(world.jobs(each)[0].reason, advice);

    let mut any = new_work();
    (any.any, any.items) = (true, vec!["1".into(), "2".into(), "3".into()]);
    let (anywhere, nowhere) = (world.run("all", any.clone()), world.run("h0,h1", any));
    assert_eq!([anywhere, nowhere].map(|run| world.until_ended(run).state), [RunState::Succeeded, RunState::Failed]);
    assert!(world.jobs(nowhere)[0].reason.ends_with("upgrade it"));
    world.assert_sound();
}

#[test]
fn new_work_waits_for_the_last_controller_and_its_first_use_raises_the_format() {
    let mut world = World::new(Setup { older_controllers: vec![2], ..Setup::default() });
    let refused = world.call(Call::Submit(Box::new(Workflow::new("h0", new_work())), String::new()));
    assert!(matches!(&refused, Answer::Refused(why) if why.message.starts_with("controller")), "{refused:?}");
    world.upgrade_controller(2, SECOND);
    world.pass(10 * SECOND);
    let plain = world.run("h0", work(1));
    assert_eq!(world.until_ended(plain).state, RunState::Succeeded);
    assert_eq!(world.machine().unwrap().store_format(), 1);

    let run = world.run("h0", new_work());
    assert_eq!(world.until_ended(run).state, RunState::Succeeded);
    world.fail_over();
    assert_eq!(world.machine().unwrap().store_format(), 2);
    world.assert_sound();
}

#[test]
fn an_older_client_cannot_put_back_a_definition_that_it_has_read_only_in_part() {
    let mut world = World::new(Setup::default());
    let mut schedule = Schedule::default();
    (schedule.name, schedule.every, schedule.workflow) =
        ("new".into(), Some(seconds(60)), Workflow::new("h0", new_work()));
    assert_eq!(world.call(Call::PutSchedule(Box::new(schedule.clone()))), Answer::Done);
    let mut stripped = schedule.clone();
    stripped.workflow.steps[0].requires.clear();
    let answer = world.call(Call::PutScheduleFromOldClient(Box::new(stripped.clone())));
    assert!(
        matches!(&answer, Answer::Refused(refusal) if refusal.message.contains("upgrade the client")),
        "{answer:?}"
    );
    assert_eq!(world.call(Call::PutSchedule(Box::new(schedule))), Answer::Done);
    stripped.name = "other".into();
    assert_eq!(world.call(Call::PutScheduleFromOldClient(Box::new(stripped))), Answer::Done);
}

fn sync_with(option: fn(&mut FileSync) -> &mut bool) -> Step {
    let (mut step, mut sync) = (work(1), FileSync::default());
    *option(&mut sync) = true;
    Program::as_sync(&mut step, sync);
    step
}

#[test]
fn a_syncs_option_is_kept_from_older_builds_though_the_caller_names_no_feature() {
    let mut world = World::new(Setup { older_hosts: vec![0], ..Setup::default() });
    for harmless in [sync_with(|sync| &mut sync.checksum), sync_with(|sync| &mut sync.follow_unsafe_links)] {
        let run = world.run("h0", harmless);
        assert_eq!(world.until_ended(run).state, RunState::Succeeded);
    }
    assert_eq!(world.machine().unwrap().store_format(), 1);
    for (step, feature) in [
        (sync_with(|sync| &mut sync.dry_run), "sync-dry-run"),
        (sync_with(|sync| &mut sync.diff), "sync-diff"),
        (sync_with(|sync| &mut sync.keep_modes), "sync-keep-modes"),
        (sync_with(|sync| &mut sync.in_place), "sync-in-place"),
    ] {
        let run = world.run("h[0:1]", step);
        world.until_ended(run);
        assert_eq!(states(&world, run), [JobState::Failed, JobState::Succeeded]);
        assert!(world.jobs(run)[0].reason.contains(feature));
    }
    assert_eq!(world.machine().unwrap().store_format(), 2);
    world.assert_sound();
}

#[test]
fn a_scheduled_dry_run_waits_for_the_last_controller_and_is_safe_from_older_clients() {
    let mut world = World::new(Setup { older_controllers: vec![2], ..Setup::default() });
    let mut schedule = Schedule::default();
    schedule.name = "drift".into();
    schedule.every = Some(seconds(60));
    schedule.workflow = Workflow::new("h0", sync_with(|sync| &mut sync.dry_run));
    let is_refused = |answer: Answer| matches!(answer, Answer::Refused(why) if why.message.contains("sync-dry-run"));
    assert!(is_refused(world.call(Call::PutSchedule(Box::new(schedule.clone())))));
    world.upgrade_controller(2, SECOND);
    world.pass(10 * SECOND);
    assert_eq!(world.call(Call::PutSchedule(Box::new(schedule.clone()))), Answer::Done);
    schedule.workflow = Workflow::new("h0", sync_with(|sync| &mut sync.delete));
    assert!(is_refused(world.call(Call::PutScheduleFromOldClient(Box::new(schedule)))));
}
