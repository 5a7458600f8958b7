# yaml-language-server: $schema=../../schema/workflow.json
name: archive
hosts: role=db
wait_online: 10m
inputs:
  root: {required: true, description: the directory that holds the trees}
  dest: {required: true, description: where the archives go}
  trees: [data, uploads]
steps:
  - run: [mkdir, -p, "{{ inputs.dest }}"]
  - id: pack
    loop: inputs.trees
    shell: tar -C "$ROOT" -czf "$FILE.part" -- "$TREE" && mv "$FILE.part" "$FILE"
    env: {ROOT: "{{ inputs.root }}", TREE: "{{ item }}", FILE: "{{ inputs.dest }}/{{ item }}.tar.gz"}
    lock: backup-disk:2  # two hosts at a time, across the cluster
    retries: 2
