# yaml-language-server: $schema=../../../schema/budget.json
name: web
hosts: role=web
max_out: 25%
