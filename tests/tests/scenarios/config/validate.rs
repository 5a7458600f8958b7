//! Files are checked with no cluster and no profile.

use leasehand_tests::harness::Sandbox;

use super::{FLEET, Prints, check_out, write};

#[tokio::test]
async fn validate_reports_every_bad_file_of_any_kind_and_passes_over_what_definitions_carry() {
    let sandbox = Sandbox::create();
    check_out(&sandbox, "fleet");
    sandbox
        .write("release.yaml", "inputs: {version: {required: true}}\nsteps: [{run: [echo, '{{ inputs.version }}']}]\n");
    let good = sandbox.leasehand(["validate", "fleet", "release.yaml", "--json"]).run().await.exits(0).json();
    let kinds = Vec::from_iter(good.as_array().unwrap().iter().map(|file| file["kind"].as_str().unwrap()));
    assert_eq!(kinds, ["budget", "notifier", "policy", "rule", "runbook", "schedule", "workflow"]);

    write(&sandbox, "fleet/schedules/late.yaml", "name: late\ncron: 0 25 * * *\nrunbook: restart\n");
    write(&sandbox, "fleet/schedules/twin.yaml", FLEET[1].1);
    write(&sandbox, "fleet/rules/misplaced.yaml", FLEET[1].1);
    write(&sandbox, "fleet/issuers/sso.yaml", "name: sso\n");
    write(&sandbox, "fleet/deep/down/steps.yml", "hosts: all\nsteps:\n  - rn: [id]\n");
    write(&sandbox, "empty/README.md", "");
    write(&sandbox, "fleet/deep/large.yaml", "steps: [script: large.sh]\n");
    std::fs::File::create(sandbox.work("fleet/deep/large.sh")).unwrap().set_len((16 << 20) + 1).unwrap();
    let mut bad = sandbox.leasehand(["validate", "fleet", "absent.yaml", "empty"]).run().await.exits(2);
    for text in
        ["late.yaml:2:7:", "nightly.yaml too", "misplaced.yaml", "sso.yaml:1:1:", "steps.yml:3:5:", "absent.yaml"]
    {
        bad = bad.says(text);
    }
    bad.says("empty has no file").says("large.yaml:1:17: a script may have").prints("checked 14 files; 8 bad");
}
