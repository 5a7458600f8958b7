//! This build opens what an earlier one stored, as kept in `tests/fixtures`.
//!
//! Every process reads a clock that is set from the fixtures' own date, so the day of the test does not matter.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use leasehand_tests::harness::{FakeClock, Launch, Output, Process, Sandbox, skip, unused_address, wait_for};
use prost::encoding::{bytes, decode_varint, encode_varint, string};
use serde_json::{Value, json};

use super::specimen::{self, LINES, SECRET, TICKS};

/// Long after every certificate in the fixtures has expired.
const YEARS: i64 = 3 * 365 * 86_400;

#[tokio::test]
async fn the_stored_formats_of_every_release_are_read() {
    for release in super::recorded_releases() {
        let Some(site) = Site::unpack(&release, 60).await else { return };
        site.assert_all_is_there().await;
    }
}

#[tokio::test]
async fn a_backup_of_every_release_is_restored_years_later() {
    for release in super::recorded_releases() {
        let Some(site) = Site::unpack(&release, YEARS).await else { return };
        let dir = site.sandbox.path("controller");
        fs::remove_file(format!("{dir}/store.redb")).unwrap();
        let restored =
            site.cli(&["restore", &format!("{dir}/backup"), "--dir", &dir, "--json"]).run().await.exits(0).json();
        let live = if site.has_format_two() { 2 } else { 1 };
        assert!(restored["generation"] == 1 && restored["ended_runs"] == live, "{restored}");
        let _controller = site.start_controller().await;
        site.assert_history().await;
        assert_eq!(site.json(&["show", site.run("unreported")]).await["jobs"][0]["state"], "lost");
    }
}

/// This keeps the means of making fixtures in order, and is how `scripts/refresh` makes those of a new release.
#[tokio::test]
async fn new_fixtures_hold_what_the_stored_ones_do() {
    let sandbox = Sandbox::create();
    if FakeClock::new(&sandbox, "clock", 0).is_none() {
        return skip("libfaketime");
    }
    let out = super::recording_in().unwrap_or_else(|| sandbox.path("fixtures"));
    specimen::make(&out).await;
    Site::unpack(out.as_ref(), YEARS).await.unwrap().assert_all_is_there().await;
}

/// A copy of the fixtures, at a new address.
pub struct Site {
    pub sandbox: Sandbox,
    clock: FakeClock,
    address: String,
    facts: Value,
    pub is_years_later: bool,
}

impl Site {
    async fn unpack(fixtures: &Path, seconds_later: i64) -> Option<Site> {
        let (sandbox, address, fixtures) = (Sandbox::create(), unused_address(), fixtures.display());
        let facts: Value = serde_json::from_slice(&fs::read(format!("{fixtures}/facts.json")).unwrap()).unwrap();
        let offset = facts["time"].as_i64().unwrap() + seconds_later - specimen::now();
        let Some(clock) = FakeClock::new(&sandbox, "clock", offset) else {
            skip("libfaketime");
            return None;
        };
        for name in ["controller", "store", "blobs", "backup", "agent", "profile"] {
            let dir = sandbox.path(if ["agent", "profile"].contains(&name) { name } else { "controller" });
            fs::create_dir_all(&dir).unwrap();
            let tar = sandbox.program("tar").args(["--no-same-owner", "-C", &dir, "-xzf"]);
            tar.args([format!("{fixtures}/{name}.tar.gz")]).run().await.exits(0);
        }
        for dir in ["controller/admin", "agent", "profile"] {
            let file = sandbox.path(&format!("{dir}/profile.toml"));
            let (text, old) = (fs::read_to_string(&file).unwrap(), facts["address"].as_str().unwrap());
            assert!(text.contains(old), "{text}");
            fs::write(&file, text.replace(old, &address)).unwrap();
        }
        Some(Site { sandbox, clock, address, facts, is_years_later: seconds_later >= YEARS })
    }

    async fn assert_all_is_there(&self) {
        let _controller = self.start_controller().await;
        self.assert_history().await;

        self.claim_journal();
        let _agent = self.clock.apply(self.sandbox.agent(["--dir", &self.sandbox.path("agent")])).spawn();
        wait_for("the result in the agent's journal", async || {
            let job = &self.json(&["show", self.run("unreported")]).await["jobs"][0];
            (job["exit_code"] == 5 || job["attempts"][0]["late_result"]["exit_code"] == 5).then_some(())
        })
        .await;
        wait_for("the output in the agent's spool", async || {
            (self.cli(&["logs", self.run("unreported")]).run().await.stdout == "line\n".repeat(LINES)).then_some(())
        })
        .await;
        if self.has_format_two() {
            super::format_two::assert_host_is_out_of_budget(self).await;
        }
        // A retry reads the run's input from the blobs again.
        let again = self.cli(&["retry", self.run("stored"), "--json"]).run().await.exits(1).json();
        assert_eq!(again["jobs"][0]["stdout"], format!("{LINES}\n"));
        let test = format!("test \"$VALUE\" = {SECRET}");
        self.ok(&["run", "web-1", "--secret", "VALUE=password", "--shell", &test]).await;
        self.ok(&["emit", "greet/x", "--data", r#"{"name": "Ann"}"#]).await;
        let reaction = wait_for("the rule's run", async || {
            let runs = self.json(&["runs", "--rule", "greet", "--state", "succeeded"]).await;
            runs[0]["id"].as_str().map(str::to_owned)
        })
        .await;
        assert_eq!(self.ok(&["logs", &reaction]).await.stdout, "Ann\n");
    }

    async fn assert_history(&self) {
        let archived = self.json(&["show", self.run("archived")]).await;
        let job = &archived["jobs"][0];
        assert!(job["host"] == "web-1" && job["exit_code"] == 3 && job["stderr"] == "trouble\n", "{archived:.2000}");
        assert!(self.ok(&["logs", self.run("archived")]).await.stdout == "line\n".repeat(LINES));
        assert_eq!(self.json(&["show", self.run("stored")]).await["jobs"][0]["stdout"], format!("{LINES}\n"));

        let ticks = self.ok(&["events", "--after", "0", "--tag", "tick", "--json"]).await.json_lines();
        let mut numbers: Vec<_> = ticks.iter().map(|event| event["data"]["number"].as_u64().unwrap()).collect();
        numbers.sort_unstable();
        assert!(numbers.into_iter().eq(0..TICKS as u64));

        let schedule = &self.json(&["schedule", "list"]).await[0];
        assert!(schedule["name"] == "leap" && schedule["timezone"] == "Europe/Berlin", "{schedule}");
        let tokens = self.json(&["token", "list"]).await;
        assert!(tokens.as_array().unwrap().iter().any(|token| token["labels"] == json!({"role": "db"})), "{tokens}");

        let as_ann = |args| self.cli(args).env("LEASEHAND_PROFILE", self.sandbox.path("profile"));
        let host = &as_ann(&["hosts", "--json"][..]).run().await.exits(0).json()[0];
        assert!(host["name"] == "web-1" && host["labels"] == json!({"role": "web"}), "{host}");
        as_ann(&["run", "web-1", "--", "true"]).run().await.exits(4).says("viewer");
        if self.has_format_two() {
            super::format_two::assert_is_there(self).await;
        }
    }

    /// The first release's fixtures have not.
    fn has_format_two(&self) -> bool {
        self.facts["runs"].get("staged").is_some()
    }

    /// An agent drops the entries of a journal that was copied, which it knows by the directory's inode. So each is
    /// given this copy's: a further `Record.terms.directory` at the end of a message overrides the first.
    fn claim_journal(&self) {
        let journal = self.sandbox.path("agent/journal");
        let id = fs::read_to_string(format!("{journal}/id")).unwrap();
        let (mut terms, mut addition) = (Vec::<u8>::new(), Vec::<u8>::new());
        string::encode(2, &format!("{id}.{:x}", fs::metadata(&journal).unwrap().ino()), &mut terms);
        bytes::encode(1, &terms, &mut addition);
        for file in fs::read_dir(&journal).unwrap().map(|entry| entry.unwrap().path().join("record")) {
            // The record is empty in a spare directory, which an agent keeps for a few seconds after a job.
            let Some(record) = fs::read(&file).ok().filter(|record| !record.is_empty()) else { continue };
            let (mut rest, mut length) = (record.as_slice(), Vec::<u8>::new());
            let first = decode_varint(&mut rest).unwrap() as usize;
            encode_varint((first + addition.len()) as u64, &mut length);
            fs::write(file, [&length[..], &rest[..first], &addition[..], &rest[first..]].concat()).unwrap();
        }
    }

    async fn start_controller(&self) -> Process {
        let dir = self.sandbox.path("controller");
        let controller = self
            .cli(&[
                "controller",
                "--dir",
                &dir,
                "--listen",
                &self.address,
                "--retain",
                "3650d",
                "--audit-retain",
                "3650d",
            ])
            .spawn();
        controller.wait_to_print("registered").await;
        controller
    }

    pub fn run(&self, name: &str) -> &str {
        self.facts["runs"][name].as_str().unwrap()
    }

    fn cli(&self, args: &[&str]) -> Launch {
        self.clock.apply(self.sandbox.leasehand(args).env("LEASEHAND_PROFILE", self.sandbox.path("controller/admin")))
    }

    pub async fn ok(&self, args: &[&str]) -> Output {
        self.cli(args).run().await.exits(0)
    }

    pub async fn json(&self, args: &[&str]) -> Value {
        self.ok(&[args, &["--json"]].concat()).await.json()
    }
}
