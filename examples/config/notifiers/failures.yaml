# yaml-language-server: $schema=../../../schema/notifier.json
name: failures
match: [run/*/finished, schedule/*/skipped]
when: event.data.state | default('') != 'succeeded'
webhook: {url: "http://127.0.0.1:9000/leasehand"}     # a stand-in for your receiver
