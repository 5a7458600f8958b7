# yaml-language-server: $schema=../../../schema/runbook.json
name: restart
description: Restart a service on one web host.
callers: [group/on-call]
workflow:
  hosts: "{{ inputs.host }}"
  budget: web
  inputs:
    host: {type: host, within: role=web}
    service: {choices: [nginx, app]}
  steps:
    - run: [systemctl, restart, "{{ inputs.service }}"]
    - run: [systemctl, is-active, "{{ inputs.service }}"]
      until: 1m
