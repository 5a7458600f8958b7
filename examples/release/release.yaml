# yaml-language-server: $schema=../../schema/workflow.json
name: release
inputs:
  version: {type: string, pattern: '[0-9]+(\.[0-9]+)*'}
  root: {type: string, pattern: '/.+', description: each host works in a directory of its name below this}
env:
  DIR: "{{ inputs.root }}/{{ host.name }}"
  VERSION: "{{ inputs.version }}"
stages:
  - id: build
    hosts: pool=build
    any: true                     # one host for all the stage's steps
    steps:
      - {id: make, script: build.sh}
      - {id: keep, save: {name: app, src: "{{ inputs.root }}/{{ host.name }}/dist"}}

  - id: find                      # with no `needs`, it follows the stage above
    hosts: role=db
    any: true
    steps:
      - id: ask                   # a stand-in for asking the database which host is its primary
        shell: echo "primary=$(cat "$DIR/primary" 2>/dev/null || echo "$LEASEHAND_HOST")" >>"$LEASEHAND_OUTPUT"

  - id: migrate
    hosts: "{{ steps.ask.outputs.primary }}"
    within: role=db               # whatever that host answers, the stage stays inside this
    steps:
      - id: schema
        shell: mkdir -p "$DIR" && echo "$VERSION" >>"$DIR/migrations" && echo "migrated to $VERSION"

  - id: workers
    hosts: role=worker
    steps:
      - id: worker
        use: install.yaml
        inputs: {version: "{{ inputs.version }}", dir: "{{ inputs.root }}/{{ host.name }}"}

  - id: web
    needs: [migrate]              # so it runs beside `workers`
    hosts: role=web
    batch: [1, 25%]
    offline: skip
    budget: web
    steps:
      - id: web
        use: install.yaml
        inputs: {version: "{{ inputs.version }}", dir: "{{ inputs.root }}/{{ host.name }}"}
      - id: health
        shell: '"$DIR/current/health" "$DIR"'
        until: 3s                 # a real service would get minutes, here and below
      - {id: soak, wait: 1s, when: batch.number == 1}
    rescue:
      - {id: evidence, shell: 'ls -l "$DIR"'}
    rollback:
      - id: restore
        script: [activate.sh, "{{ inputs.root }}/{{ host.name }}", "{{ steps.web_switch.outputs.previous }}"]
        when: steps.web_switch.changed
