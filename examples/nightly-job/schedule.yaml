# yaml-language-server: $schema=../../schema/schedule.json
name: nightly-archive
cron: "30 1 * * *"
timezone: Europe/Berlin
overlap: skip
timeout: 2h
inputs:
  root: /srv
  dest: /var/backups/nightly
workflow: archive.yaml
