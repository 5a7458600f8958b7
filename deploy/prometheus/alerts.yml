# Sample alerts for one Leasehand cluster, whose controllers are scraped as the job `leasehand`.
# docs/monitoring.md explains each metric. The thresholds are starting points.
groups:
  - name: leasehand-controllers
    rules:
      - alert: LeasehandNoLeader
        expr: absent(leasehand_leader{job="leasehand"} == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No controller leads, so no job starts or ends.
          description: Run `leasehand status`, and check the store.

      - alert: LeasehandControllerDown
        expr: up{job="leasehand"} == 0 or leasehand_ready == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is down or not ready."
          description: Its /readyz and its log say why.

      - alert: LeasehandLeaderKeepsChanging
        expr: sum by (job) (increase(leasehand_terms_total[15m])) > 3
        labels: {severity: warning}
        annotations:
          summary: The leader has changed more than three times in 15 minutes.
          description: Check the latency of etcd's disks, and the network between the controllers.

      - alert: LeasehandSlowCommits
        expr: histogram_quantile(0.99, sum by (job, le) (rate(leasehand_commit_seconds_bucket[5m]))) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One commit in a hundred takes over {{ $value | humanizeDuration }}."
          description: Every start and result waits for one. Check the store's disks.

      - alert: LeasehandSlowDispatch
        expr: histogram_quantile(0.9, sum by (job, le) (rate(leasehand_dispatch_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Jobs that nothing holds up take {{ $value | humanizeDuration }} to start."
          description: The leader is short of CPU, or its commits are slow.

      # A controller renews its own certificate. The others are yours to replace.
      - alert: LeasehandCertificateExpires
        expr: >
          leasehand_certificate_expiry_timestamp_seconds{certificate!="controller"} - time() < 21 * 86400
          or leasehand_certificate_expiry_timestamp_seconds{certificate="controller"} - time() < 3 * 86400
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.certificate }} certificate of {{ $labels.instance }} expires in {{ $value | humanizeDuration }}."
          description: Replace it, and restart the controller.

      - alert: LeasehandManyDenials
        expr: sum by (job, caller) (increase(leasehand_denials_total[10m])) > 100
        labels: {severity: warning}
        annotations:
          summary: "Many {{ $labels.caller }} calls are denied."
          description: "`leasehand audit` shows whose they are, except for the webhook's."

  - name: leasehand-store
    rules:
      - alert: LeasehandStoreDown
        expr: leasehand_store_up == 0 or leasehand_store_alarms > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The store does not answer {{ $labels.instance }}, or has raised an alarm."
          description: Run `leasehand status`.

      - alert: LeasehandStoreMemberDown
        expr: max by (job) (leasehand_store_members_down) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A member of etcd does not answer.
          description: "`leasehand status` names it."

      - alert: LeasehandUpkeepFailing
        expr: max by (job, task) (leasehand_upkeep_failing) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The leader's {{ $labels.task }} keeps failing, so the store or the blob store grows."
          description: "`leasehand status` has the error."

      - alert: LeasehandStoreFilling
        expr: max by (job) (leasehand_store_used_bytes / leasehand_store_high_water_bytes) > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The store is at {{ $value | humanizePercentage }} of the mark at which runs are refused."
          description: If leasehand_runs_unarchived is high, check the blob store. If leasehand_runs_live is, cancel runs.

  - name: leasehand-work
    rules:
      - alert: LeasehandHostsOffline
        expr: >
          max by (job) (leasehand_hosts{state="offline"})
          / sum by (job) (max by (job, state) (leasehand_hosts{state!="revoked"})) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the hosts are offline."
          description: "`leasehand hosts` shows which."

      - alert: LeasehandHostConflict
        expr: max by (job) (leasehand_host_conflicts) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Two agents claim one host's identity.
          description: A machine was cloned, or a key was copied. `leasehand hosts` shows which.

      - alert: LeasehandAttemptsLost
        expr: sum by (job) (increase(leasehand_attempts_lost_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Attempts were lost, and their outcome is unknown.
          description: "`leasehand runs --state failed` lists their runs, unless a retry succeeded."

      # Delays, windows, retries, pauses and waits for an event or another run are as long as somebody asked, and an
      # approval has a time-out of its own.
      - alert: LeasehandLongWait
        expr: max by (job, reason) (leasehand_queue_oldest_wait_seconds{reason!~"delay|window|retry|run|pause|event|approval"}) > 1800
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Work has waited {{ $value | humanizeDuration }}; the reason is {{ $labels.reason }}."
          description: "`leasehand why RUN` names what holds it up."

      - alert: LeasehandRuleBehind
        expr: >
          max by (job) (leasehand_rule_oldest_wait_seconds{state="active"}) > 900
          or max by (job) (leasehand_rule_backlog_events{state="active"}) > 10000
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A rule is not keeping up with its events.
          description: "`leasehand rule list` shows what each waits for."

  - name: leasehand-schedules
    rules:
      # The time counts from the first tick that no success has followed, so one threshold fits every cadence, and a
      # schedule that has never succeeded too. It must be longer than a run takes.
      - alert: LeasehandScheduleNoSuccess
        expr: >
          time() - max by (job, schedule) (leasehand_schedule_due_timestamp_seconds) > 2 * 3600
          unless max by (job, schedule) (leasehand_schedule_paused) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Schedule {{ $labels.schedule }} was due {{ $value | humanizeDuration }} ago, and has not succeeded since."
          description: "`leasehand schedule show {{ $labels.schedule }}` has its last run, and any problem."

      # This includes paused schedules, because revoking a user pauses theirs.
      - alert: LeasehandScheduleProblem
        expr: max by (job, schedule) (leasehand_schedule_problem) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The next tick of schedule {{ $labels.schedule }} cannot start a run."
          description: "`leasehand schedule show {{ $labels.schedule }}` says why."

  - name: leasehand-notifiers
    rules:
      - alert: LeasehandNotifierBehind
        expr: max by (job, notifier) (leasehand_notifier_oldest_wait_seconds) > 900
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Notifier {{ $labels.notifier }} has held an event for {{ $value | humanizeDuration }}."
          description: "`leasehand notifier show {{ $labels.notifier }}` has its receiver's last answer."

      - alert: LeasehandNotifierGaveUp
        expr: max by (job, notifier) (increase(leasehand_notifier_given_up_events_total[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Notifier {{ $labels.notifier }} has given up some events."
          description: "`leasehand notifier show {{ $labels.notifier }}` says which, and why."
