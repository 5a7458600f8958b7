# yaml-language-server: $schema=../../schema/workflow.json
#
#   leasehand hosts --behind --names >behind
#   leasehand apply upgrade.yaml --hosts @behind --input package="$PWD/leasehand-agent_0.1.1-1_amd64.deb"
name: upgrade-agents
hosts: all
batch: [1, 25%]        # one canary, then a quarter at a time; the first failure stops the run
run_lock: upgrade-agents
offline: skip          # they stay in `hosts --behind`, for the next time
inputs:
  package: {required: true, description: "the absolute path of a .deb, an .rpm or a .tar.gz on this machine"}
steps:
  - id: send
    sync: {src: "{{ inputs.package }}", dest: /var/cache/leasehand-agent.package, mode: "0600"}
  # The job outlives the agent that it restarts, and only the new agent can report it. If that one does not come back,
  # the job is lost and the rollout stops.
  - id: install
    script: [install.sh, /var/cache/leasehand-agent.package]
    timeout: 10m
    lost_after: 1m
  - id: check
    run: [/usr/bin/leasehand-agent, --version]
