# yaml-language-server: $schema=../../../schema/schedule.json
name: nightly-backup
cron: "30 2 * * *"
runbook: backup
inputs: {database: shop}
