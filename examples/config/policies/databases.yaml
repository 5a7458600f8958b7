# yaml-language-server: $schema=../../../schema/policy.json
name: databases
description: Only a backup runs on a database host without a second person.
hosts: role=db
approve: {by: [group/dba]}
except: [runbook/backup]
