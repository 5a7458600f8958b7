# yaml-language-server: $schema=../../schema/workflow.json
description: Puts the artifact `app` on a host, and makes it the current release. release.yaml uses this for two tiers.
inputs:
  version: {type: string}
  dir: {type: string}
steps:
  - id: prepare
    run: [mkdir, -p, "{{ inputs.dir }}/releases"]
  - id: copy
    sync: {artifact: app, dest: "{{ inputs.dir }}/releases/{{ inputs.version }}"}
  - id: switch
    script: [activate.sh, "{{ inputs.dir }}", "{{ inputs.version }}"]
