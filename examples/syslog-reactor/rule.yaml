# yaml-language-server: $schema=../../schema/rule.json
# Try it with: leasehand emit napalm/syslog/junos/INTERFACE_DOWN/sw-1 --data '{"host": "sw-1", "severity": 3}'
name: record-syslog
match: napalm/syslog/**
when: event.data.severity <= 4
concurrency: 8         # further events wait their turn; none is dropped
workflow:
  hosts: role=db
  any: true
  inputs:
    dir: /var/log/network
  steps:
    # The event reaches the job as data, on stdin, and is never part of the shell's text.
    - shell: mkdir -p "$DIR" && cat > "$DIR/$SEQ.json"
      env: {DIR: "{{ inputs.dir }}", SEQ: "{{ event.seq }}"}
      stdin: "{{ event.data | tojson }}"
      retries: 3
