# yaml-language-server: $schema=../../../schema/runbook.json
name: upgrade
description: Install a version on one web host, and on the rest once somebody has looked at that one.
callers: [group/developers, user/ci]
workflow:
  hosts: role=web
  batch: [1, 25%]
  budget: web
  inputs:
    version: {type: string, pattern: '[0-9]+(\.[0-9]+)*'}
  steps:
    - run: [apt-get, install, --yes, "app={{ inputs.version }}"]
    - approve: {by: [group/sre], timeout: 4h}
      when: batch.number == 1
