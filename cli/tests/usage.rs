//! The binary's help and its refusals, which need no cluster.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::process::{Command, Output};

use serde_json::Value;

/// The binary, with no profile to find.
fn leasehand(args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_leasehand"));
    command.env_clear().env("XDG_CONFIG_HOME", "/nonexistent").args(args);
    command
}

fn output(args: &[&str]) -> Output {
    leasehand(args).output().unwrap()
}

#[track_caller]
fn assert_refused(output: &Output, code: i32, expected: &str) {
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(said.contains(expected), "expected {expected:?} in {said:?}");
    assert_eq!((output.status.code(), output.stdout.as_slice()), (Some(code), b"".as_slice()), "{said}");
}

#[test]
fn help_has_examples_and_exits_0() {
    for args in [&["--help"][..], &["run", "--help"], &["help", "dev"], &["token", "create", "-h"]] {
        let output = output(args);
        assert!(output.status.success() && String::from_utf8_lossy(&output.stdout).contains("Examples:"), "{args:?}");
    }
    assert_refused(&output(&[]), 2, "Usage:");
}

#[test]
fn bad_usage_exits_2_and_shows_the_right_form_before_any_profile_is_needed() {
    for (args, expected) in [
        (&["atach"][..], "'attach'"),
        (&["run", "all"], "nothing to run"),
        (&["run", "all", "uptime"], "`--` is missing"),
        (&["run", "web-1", "web-2", "--", "id"], "web-1,web-2"),
        (&["run", "all", "--shell", "id", "--", "id"], "both a program and --shell"),
        (&["run", "all", "--timeout", "soon", "--", "id"], "--timeout"),
        (&["run", "all", "--not-during", "4-7", "--", "id"], "04:00-07:00"),
        (&["run", "all", "--env", "MODE", "--", "id"], "NAME=VALUE"),
        (&["run", "all", "--user", "", "--", "id"], "--user is empty"),
        (&["run", "@/nonexistent/hosts", "--", "id"], "/nonexistent/hosts"),
        (&["run", "all", "--secret", "db", "--", "id"], "VAR=NAME"),
        (&["secret", "set", "db", "hunter2"], "standard input"),
        (&["secret", "set", "db=hunter2"], "standard input"),
        (&["secret", "set", "db/main"], "secret name"),
        (&["secret", "set", "db", "--hosts", "fact.os=debian"], "cannot use a fact"),
        (&["secret", "set", "db", "--hosts", " "], "target"),
        (&["secret", "set", "db", "--users", ""], "it is empty"),
        (&["start", "restart", "--input", "host"], "NAME=VALUE"),
        (&["start", "restart", "--offline", "fail"], "skip"),
        (&["start", "restart", "--budget", "web"], "--budget"),
        (&["start", "restart", "--inputs", "/nonexistent/inputs.yaml"], "/nonexistent/inputs.yaml"),
        (&["runbook", "add", "/nonexistent/restart.yaml"], "/nonexistent/restart.yaml"),
        (&["run", "all", "--override", "", "--", "id"], "--override"),
        (&["approve", "7k2m", "--yes", "--show"], "cannot be used with"),
        (&["user", "add", "ann", "--role", "viewer"], "--out"),
        (&["user", "add", "ann", "--role", "viewer", "--no-profile", "--out", "ann"], "cannot be used with"),
        (&["hosts", ""], "target"),
        (&["cancel"], "<RUN>"),
        (&["cancel", "last", "--state", "pending"], "cannot be used with"),
        (&["token", "create", "--uses", "0"], "`unlimited`"),
        (&["runs", "--state", "done"], "succeeded"),
        (&["dev", "run", "all", "--retries", "many", "--", "id"], "--retries"),
    ] {
        assert_refused(&output(args), 2, expected);
    }
}

#[test]
fn an_argument_that_is_not_utf8_is_named() {
    let output = leasehand(["run", "all", "--", "cat"]).arg(OsStr::from_bytes(b"caf\xe9")).output().unwrap();
    assert_refused(&output, 2, r#""caf\xE9" is not UTF-8"#);
}

#[test]
fn a_missing_profile_exits_4_and_says_how_to_get_one() {
    assert_refused(&output(&["hosts"]), 4, "leasehand dev");
}

#[test]
fn with_json_an_error_is_json_too() {
    for (args, kind, code) in [(["--json", "hosts"], "profile", 4), (["show", "--json"], "usage", 2)] {
        let output = output(&args);
        let error = &serde_json::from_slice::<Value>(&output.stdout).unwrap()["error"];
        assert_eq!((error["kind"].as_str(), output.status.code()), (Some(kind), Some(code)));
        assert_eq!(error["exit_code"], code);
    }
}

#[test]
fn a_mistake_in_a_configuration_file_is_given_its_line() {
    let dir = tempfile::tempdir().unwrap();
    let file = dir.path().join("controller.toml");
    std::fs::write(&file, "dir = \"/nonexistent\"\nleese = \"5s\"\n").unwrap();
    let output = leasehand(["controller", "--config"]).arg(&file).output().unwrap();
    assert_refused(&output, 2, "controller.toml:2: unknown key \"leese\"; did you mean `lease`?");
}

#[test]
fn completions_know_the_options() {
    for shell in ["bash", "zsh", "fish"] {
        assert!(String::from_utf8_lossy(&output(&["completions", shell]).stdout).contains("max-failures"), "{shell}");
    }
}

#[test]
fn a_closed_pipe_ends_a_command_quietly() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = leasehand(["completions", "bash"]).stdout(writer).output().unwrap();
    assert_eq!((output.status.code(), output.stderr), (Some(0), Vec::new()));
}
