# yaml-language-server: $schema=../../schema/workflow.json
name: config-push
hosts: role=web
batch: 25%
inputs:
  workers: {type: number, default: 4}
  dest: /etc/app/app.conf
  reload: systemctl reload app
steps:
  - id: conf
    sync: {src: app.conf.j2, dest: "{{ inputs.dest }}", template: true, mode: "0640"}
  - id: reload
    # The input is a command line, and `safe` says so. A value that is data goes through `env`, or `| quote`.
    run: [/bin/sh, -c, "{{ inputs.reload | safe }}"]
    when: steps.conf.changed
