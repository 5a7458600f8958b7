//! Work by the calendar: windows and schedules.

use leasehand_model::{EventKind, Overlap, RunState, Schedule, Step, Timestamp, WaitKind, Workflow};
use leasehand_tests::sim::{Answer, Call, Ms, Program, SECOND, Setup, World};

use crate::{cluster, seconds, wait_of, work};

const MINUTE: Ms = 60 * SECOND;
/// Half a minute before the clocks change in Berlin: 00:59:30 UTC on 28 March and on 31 October 2027.
const SPRING: Timestamp = Timestamp(1_806_195_570_000);
const AUTUMN: Timestamp = Timestamp(1_824_944_370_000);

#[test]
fn a_window_across_midnight_holds_on_both_sides_of_it() {
    // It is Tuesday, 23:59:30 UTC.
    let mut world = cluster(1, 4);
    let mut windowed = |only: &[&str], not: &[&str]| {
        let mut workflow = Workflow::new("h0", work(1));
        workflow.only_during.extend(only.iter().map(ToString::to_string));
        workflow.not_during.extend(not.iter().map(ToString::to_string));
        world.submit(workflow)
    };
    let runs = [
        windowed(&["Tue 23:00-00:02"], &[]),
        windowed(&[], &["Tue 23:00-00:02"]),
        windowed(&["23:00-01:00"], &["18:00-19:01 America/New_York"]),
    ];
    assert_eq!(wait_of(&world, runs[1]).kind, WaitKind::Window);
    assert_eq!(wait_of(&world, runs[1]).until.unwrap().to_string(), "2027-01-06T00:02:00.000Z");
    world.fail_over();
    world.until_ended(runs[1]);
    let starts = runs.map(|run| world.wall_at_start(&world.processes(run)[0]).to_string()[11..19].to_owned());
    assert_eq!(starts, ["23:59:30", "00:02:00", "00:01:00"]);
    world.assert_sound();
}

#[test]
fn a_window_that_closes_lets_the_batch_finish_and_holds_the_next() {
    let mut world = cluster(2, 1);
    let mut workflow = Workflow::new("all", work(40));
    workflow.steps.push(work(1));
    (workflow.batch, workflow.not_during) = ("1".into(), vec!["00:00-00:03".into()]);
    let run = world.submit(workflow);
    world.until_ended(run);
    let starts = world.processes(run).into_iter().map(|one| world.wall_at_start(&one).to_string()[11..19].to_owned());
    assert_eq!(Vec::from_iter(starts), ["23:59:30", "00:00:10", "00:03:00", "00:03:40"]);
    world.assert_sound();
}

#[test]
fn neither_a_job_that_waited_for_a_slot_nor_a_retry_starts_in_a_blackout() {
    let mut world = cluster(2, 1);
    world.run("h0", work(40));
    let mut flaky = Program { failures: 1, ..Program::lasting(40 * SECOND) }.step();
    flaky.retries = 1;
    let runs = [("h0", work(1)), ("h1", flaky)].map(|(host, step)| {
        let mut workflow = Workflow::new(host, step);
        workflow.not_during = vec!["00:00-00:03".into()];
        world.submit(workflow)
    });
    world.pass(MINUTE);
    assert_eq!(runs.map(|run| wait_of(&world, run).kind), [WaitKind::Window; 2]);
    world.fail_over();
    for run in runs {
        world.until_ended(run);
        assert_eq!(&world.wall_at_start(world.processes(run).last().unwrap()).to_string()[11..19], "00:03:00");
    }
    world.assert_sound();
}

#[test]
fn a_schedule_whose_run_hangs_has_one_live_run_however_many_ticks_pass() {
    for (overlap, runs, processes) in [(Overlap::Skip, 1, 1), (Overlap::Queue, 2, 1), (Overlap::Allow, 20, 4)] {
        let mut world = cluster(1, 4);
        add(&mut world, work(120), |schedule| (schedule.every, schedule.overlap) = (Some(seconds(5)), overlap));
        world.pass(50 * SECOND);
        world.fail_over();
        world.pass(102 * SECOND - world.now());
        assert_eq!(world.events(EventKind::RunSubmitted).count(), runs, "{overlap}");
        assert_eq!(world.events(EventKind::ScheduleSkipped).count(), 20 - runs, "{overlap}");
        assert_eq!(world.history().processes.len(), processes, "{overlap}");
        world.assert_sound();
    }
}

#[test]
fn a_hung_scheduled_run_is_timed_out_and_the_next_tick_runs() {
    let mut world = cluster(1, 1);
    add(&mut world, work(500), |schedule| (schedule.every, schedule.timeout) = (Some(seconds(10)), Some(seconds(25))));
    world.pass(41 * SECOND);
    let ended = Vec::from_iter(world.events(EventKind::RunFinished).filter_map(|event| event.run.clone()));
    assert_eq!((ended.len(), ended[0].state, &*ended[0].reason), (1, RunState::Failed, "the run timed out after 25s"));
    assert_eq!(world.history().processes.len(), 2);
    world.assert_sound();
}

#[test]
fn a_tick_fires_once_wherever_a_failover_falls() {
    // From before the tick is decided until after it is committed.
    for death in (9_990..10_020).step_by(2) {
        let mut world = cluster(1, 1);
        add(&mut world, work(1), |schedule| schedule.every = Some(seconds(10)));
        world.pass(death);
        world.fail_over();
        world.pass(35 * SECOND - world.now());
        assert_eq!(ticks(&world).len(), 3);
        assert_eq!(world.history().processes.len(), 3);
        world.assert_sound();
    }
}

#[test]
fn a_tick_fires_once_across_both_changes_of_the_clocks() {
    // 02:10 does not happen in spring, and happens twice in autumn, at 00:10 and 01:10 UTC.
    for (change, expected) in [(SPRING, "2027-03-28T01:"), (AUTUMN, "2027-10-31T00:10")] {
        let wall = Timestamp(change.0 - 50 * MINUTE as i64);
        let mut world = World::new(Setup { wall, hosts: 1, controllers: 2, ..Setup::default() });
        add(&mut world, work(1), |schedule| {
            (schedule.cron, schedule.timezone) = ("10 2 * * *".into(), "Europe/Berlin".into());
        });
        world.pass(55 * MINUTE);
        world.fail_over();
        world.pass(10 * MINUTE);
        let ticks = ticks(&world);
        assert!(ticks.len() == 1 && ticks[0].starts_with(expected), "{ticks:?}");
        world.assert_sound();
    }
}

#[test]
fn ticks_in_an_outage_are_recorded_and_not_run() {
    let mut world = cluster(1, 1);
    add(&mut world, work(1), |schedule| schedule.cron = "* * * * *".into());
    world.pass(MINUTE);
    (0..3).for_each(|controller| world.kill_controller(controller, 3 * MINUTE, false));
    world.pass(4 * MINUTE);

    assert_eq!(ticks(&world), ["2027-01-06T00:00", "2027-01-06T00:04"]);
    let missed = Vec::from_iter(world.events(EventKind::ScheduleMissed).map(|event| &event.data));
    assert!(missed.len() == 1 && missed[0].contains(r#""count":3"#), "{missed:?}");
    world.assert_sound();
}

#[test]
fn a_wall_clock_that_steps_back_repeats_no_tick() {
    let mut world = cluster(1, 1);
    add(&mut world, work(1), |schedule| schedule.cron = "* * * * *".into());
    world.pass(40 * SECOND);
    world.step_wall_clock(world.leader().unwrap(), -30_000);
    world.pass(90 * SECOND);
    assert_eq!(ticks(&world), ["2027-01-06T00:00", "2027-01-06T00:01"]);
    world.assert_sound();
}

fn add(world: &mut World, step: Step, describe: impl FnOnce(&mut Schedule)) {
    let mut schedule = Schedule::default();
    (schedule.name, schedule.workflow) = ("inventory".into(), Workflow::new("h0", step));
    describe(&mut schedule);
    assert_eq!(world.call(Call::PutSchedule(Box::new(schedule))), Answer::Done);
}

/// The minute of each run's submission.
fn ticks(world: &World) -> Vec<String> {
    world.events(EventKind::RunSubmitted).map(|event| event.time.to_string()[..16].to_owned()).collect()
}
