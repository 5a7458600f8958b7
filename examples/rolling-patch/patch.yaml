# yaml-language-server: $schema=../../schema/workflow.json
name: rolling-patch
hosts: role=web
batch: [1, 25%]        # one canary, then a quarter at a time; the first failure stops the run
run_lock: patching
inputs:
  upgrade: apt-get -q update && apt-get -qy upgrade
  reboot_flag: /var/run/reboot-required
  reboot_command: /sbin/reboot
  health_check: curl -fsS http://localhost/health
steps:
  - id: patch
    script: [patch.sh, "{{ inputs.upgrade }}", "{{ inputs.reboot_flag }}"]
    env: {DEBIAN_FRONTEND: noninteractive}
    timeout: 30m
  - id: reboot
    reboot: {command: ["{{ inputs.reboot_command }}"], timeout: 15m}
    when: steps.patch.outputs.reboot
  - id: health
    # The input is a command line, and `safe` says so. A value that is data goes through `env`, or `| quote`.
    run: [/bin/sh, -c, "{{ inputs.health_check | safe }}"]
    timeout: 10s
    retries: 10
    retry_max_delay: 15s
on_failure:
  - id: evidence
    shell: uptime; df -h /
