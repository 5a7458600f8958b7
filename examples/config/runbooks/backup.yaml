# yaml-language-server: $schema=../../../schema/runbook.json
name: backup
description: Dump a database on one of its hosts.
callers: [group/dba]
workflow:
  hosts: role=db
  any: true
  user: postgres
  run_lock: "backup-{{ inputs.database }}"
  inputs:
    database: {pattern: '[a-z][a-z0-9_]*'}
  steps:
    - run: [pg_dump, --format=custom, "--file=/var/backups/{{ inputs.database }}.dump", --, "{{ inputs.database }}"]
