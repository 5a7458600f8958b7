//! What reaches a terminal.

use leasehand_tests::harness::{Cluster, GATE};

/// Sets the title, clears the screen, writes to the clipboard, and returns to overwrite the host's name.
const CONTROLS: &str = r"printf 'a\033]0;title\007b\033[2Jc\033]52;c;eA==\007d\302\23331m\rfake\n' | tee /dev/stderr";

#[tokio::test]
async fn a_hosts_control_sequences_do_not_reach_the_terminal() {
    let cluster = Cluster::start(1).await;
    let commands: [&[&str]; 7] = [
        &["run", "h1", "--shell", CONTROLS],
        &["run", "h1", "--group", "--shell", CONTROLS],
        &["run", "h1", "--json", "--shell", CONTROLS],
        &["show", "last", "--json"],
        &["logs", "last"],
        &["run", "h1", "--", "fake\x1b]0;title\x07\x1b[2J"],
        &["runs"],
    ];
    for args in commands {
        let screen = cluster.cli(args).on_terminal().run().await.stdout;
        assert!(screen.contains("fake"), "{args:?}: {screen:?}");
        for control in ["\x1b]", "\x1b[2J", "\x07", "\u{9b}", "\rfake"] {
            assert!(!screen.contains(control), "{args:?} let {control:?} through: {screen:?}");
        }
    }
}

#[tokio::test]
async fn only_a_terminal_gets_colour_and_no_color_turns_it_off() {
    let cluster = Cluster::start(1).await;
    let run = cluster.cli(["run", "h1", "--", "echo", "hello"]);
    let coloured = |text: &str| {
        text.split("\x1b[")
            .skip(1)
            .any(|rest| rest.trim_start_matches(|c| matches!(c, '0'..='9' | ';')).starts_with('m'))
    };
    assert!(coloured(&run.clone().on_terminal().run().await.exits(0).stdout));
    assert!(!coloured(&run.clone().on_terminal().env("NO_COLOR", "1").run().await.exits(0).stdout));
    let piped = run.run().await.exits(0);
    assert!(!(piped.stdout + &piped.stderr).contains(['\x1b', '\r']));
}

#[tokio::test]
async fn a_terminal_shows_progress_while_jobs_run() {
    let cluster = Cluster::start(2).await;
    let run = cluster.cli(["run", "all", "--cwd", &cluster.sandbox.work(""), "--shell", GATE]).on_terminal().spawn();
    run.wait_to_print("2 running").await;
    cluster.open_gate();
    assert!(run.wait().await.exits(0).stdout.contains("2 succeeded"));
}

#[tokio::test]
async fn a_terminal_is_asked_before_a_run_on_more_than_50_hosts_and_a_script_is_not() {
    let cluster = Cluster::start(51).await;
    let starts = cluster.sandbox.work("starts");
    let run = cluster.cli(["run", "all", "--shell", &format!("echo >> {starts}")]);
    for (answer, code, started) in [("n\n", 2, 0), ("y\n", 0, 51)] {
        let mut asking = run.clone().on_terminal().spawn();
        asking.wait_to_print("51 hosts").await;
        asking.send(answer.as_bytes());
        asking.wait().await.exits(code);
        assert_eq!(cluster.sandbox.read("starts").len(), started);
    }
    run.clone().args(["--yes"]).on_terminal().run().await.exits(0);
    run.run().await.exits(0);
    assert_eq!(cluster.sandbox.read("starts").len(), 3 * 51);
}
