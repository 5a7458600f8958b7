//! Follows the tutorial as a reader would, and holds each command to the output that the page shows for it.

use std::env;

use leasehand_model::RunId;
use leasehand_model::syntax::parse_duration;
use leasehand_tests::harness::{Launch, Sandbox, binaries};

const PAGE: &str = include_str!("../../../docs/tutorial.md");

#[tokio::test]
async fn each_command_of_the_tutorial_prints_what_the_page_shows() {
    let sandbox = Sandbox::create();
    let [plain, staged] = Vec::from_iter(blocks("yaml"))[..] else { panic!("the page has two files") };
    sandbox.write("release.yaml", plain);
    sandbox.write("staged.yaml", staged);
    let sessions = blocks("console").map(|block| format!("\n{block}")).collect::<String>();
    let mut commands = sessions.split("\n$ ").skip(1).map(|text| text.split_once('\n').expect("each command prints"));

    let (command, shown) = commands.next().unwrap();
    let dev = shell(&sandbox, &format!("exec {command}")).spawn();
    dev.wait_to_print("Ctrl-C stops everything").await;
    assert_eq!(comparable(&dev.stdout()), comparable(shown), "{command}");
    let mut followed = 0;
    for (command, shown) in commands {
        let printed = shell(&sandbox, command).run().await.exits(0).stdout;
        assert_eq!(comparable(&printed), comparable(shown), "{command}");
        followed += 1;
    }
    assert_eq!(followed + 1, PAGE.matches("\n$ ").count());
}

/// The contents of the page's code blocks in this language.
fn blocks(language: &str) -> impl Iterator<Item = &'static str> {
    PAGE.split("```").skip(1).step_by(2).filter_map(move |block| block.strip_prefix(language)?.strip_prefix('\n'))
}

/// A command line with both its streams together, as on a terminal.
fn shell(sandbox: &Sandbox, command: &str) -> Launch {
    let path = format!("{}:{}", binaries().display(), env::var("PATH").unwrap());
    sandbox.program("/bin/sh").env("PATH", path).args(["-c", &format!("exec 2>&1; {command}")])
}

/// Output without what differs from one time to the next: ids, times, ports, temporary paths, column widths, and
/// the order in which hosts and streams come in.
fn comparable(output: &str) -> Vec<String> {
    let word = |word: &str| {
        let bare = word.trim_matches(['(', ')', ':', ';']);
        let is_time = bare.ends_with('s') && parse_duration(bare).is_ok() || bare.ends_with('Z') && bare.contains('T');
        let varies = is_time
            || bare.parse::<RunId>().is_ok()
            || bare.starts_with("127.0.0.1:")
            || bare.contains("/leasehand-dev-")
            || bare.contains("/tmp.");
        if varies { word.replace(bare, "…") } else { word.to_owned() }
    };
    let lines = output.lines().map(|line| Vec::from_iter(line.split_whitespace().map(word)).join(" "));
    let mut lines = Vec::from_iter(lines.filter(|line| !line.is_empty()));
    lines.sort();
    lines
}
