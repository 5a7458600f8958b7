//! Limits and defaults that more than one component relies on.

use std::time::Duration;

/// Added to every lease at the controllers' end, for clock drift and delay.
pub const MARGIN: Duration = Duration::from_millis(500);
/// From TERM to KILL, unless the step says otherwise.
pub const DEFAULT_GRACE: Duration = Duration::from_secs(5);
/// The wait before the first retry, unless the step says otherwise. It doubles from there.
pub const DEFAULT_RETRY_DELAY: Duration = Duration::from_secs(1);
/// The longest wait between retries, unless the step says otherwise.
pub const DEFAULT_RETRY_MAX_DELAY: Duration = Duration::from_secs(300);
/// The longest wait between the tries of a step with `until`, unless the step says otherwise.
pub const DEFAULT_UNTIL_MAX_DELAY: Duration = Duration::from_secs(5);
/// How long a rollback waits for an offline host or a lost attempt, unless the workflow has `wait_online`.
pub const DEFAULT_ROLLBACK_WAIT: Duration = Duration::from_secs(600);
/// How long a reboot step waits for its host, unless it has a time-out.
pub const DEFAULT_REBOOT_TIMEOUT: Duration = Duration::from_secs(600);
/// Live runs of one rule, unless it says otherwise.
pub const DEFAULT_RULE_CONCURRENCY: u32 = 100;
/// The time-out of a run that a schedule or rule starts, unless that says otherwise.
pub const DEFAULT_TRIGGERED_TIMEOUT: Duration = Duration::from_secs(3600);
/// How long approvers have, unless `approve` says otherwise.
pub const DEFAULT_APPROVAL_TIMEOUT: Duration = Duration::from_secs(86_400);
/// Bytes kept of each output stream of an attempt, unless the step says otherwise.
pub const DEFAULT_MAX_OUTPUT: u64 = 4 << 30;
/// The same for a fetch, whose output is its files, and for the files of a save.
pub const DEFAULT_MAX_FETCH: u64 = 64 << 30;
/// The longest duration anywhere in a request: ten years.
pub const MAX_DURATION: Duration = Duration::from_secs(3650 * 86_400);

/// Hosts in one run.
pub const MAX_HOSTS: usize = 100_000;
/// The names in all of a run's lists of hosts.
pub const MAX_HOST_LIST_BYTES: usize = 8 << 20;
/// The memory for the hosts of the stored runs whose lists are compressed. The store's size bounds that of the others.
pub const MAX_PACKED_HOSTS_BYTES: usize = 512 << 20;
/// Jobs in one run.
pub const MAX_JOBS: usize = 1_000_000;
/// Steps in one workflow.
pub const MAX_STEPS: usize = 2_000;
/// Stages in one workflow.
pub const MAX_STAGES: usize = 200;
/// The entries of all their `needs`, which every listing of the run repeats.
pub const MAX_NEEDS: usize = 1_000;
/// Artifacts that one workflow saves.
pub const MAX_ARTIFACTS: usize = 100;
/// The `wait` steps of one user that wait for events at once. Each is tried on every event.
pub const MAX_EVENT_WAITS: usize = 10_000;
/// Disruption budgets in the cluster.
pub const MAX_BUDGETS: usize = 1_000;
/// Runbooks in the cluster.
pub const MAX_RUNBOOKS: usize = 5_000;
/// The versions that are kept of one. Removing it deletes them all in one transition.
pub const MAX_RUNBOOK_VERSIONS: usize = 50;
/// The kept versions of all runbooks together, which the leader has in memory.
pub const MAX_ALL_RUNBOOKS_BYTES: usize = 256 << 20;
/// The users and groups that may start one runbook.
pub const MAX_CALLERS: usize = 1_000;
/// The description of a runbook or a policy.
pub const MAX_DESCRIPTION_BYTES: usize = 4 << 10;
/// Policies in the cluster. Each job is matched against every one as it starts.
pub const MAX_POLICIES: usize = 100;
/// Matching one host against the targets of all policies, in a [`Meter`](crate::template::Meter)'s units.
pub const MAX_POLICIES_COST: u64 = 600;
/// The entries of a policy's `except`.
pub const MAX_EXCEPTIONS: usize = 1_000;
/// The users and groups in one `approve`, and its `count`.
pub const MAX_APPROVERS: usize = 32;
/// The requests for approval of one run.
pub const MAX_APPROVALS: usize = 1_000;
/// The reason for a rejection or an override.
pub const MAX_REMARK_BYTES: usize = 1 << 10;
/// Items in one loop.
pub const MAX_ITEMS: usize = 10_000;
/// A workflow and its hosts' names together, as they are encoded, with the names compressed if need be. They must fit
/// one store record.
pub const MAX_RUN_BYTES: usize = 900 << 10;
/// A larger loop item is not stored again in its job's record, because the run's record has it.
pub const MAX_STORED_ITEM_BYTES: usize = 64 << 10;
/// A run's loop items, counted for each attempt that its jobs may have. Past this, only short ones are repeated in
/// records and events, or one run could fill the store.
pub const MAX_REPEATED_ITEM_BYTES: usize = 64 << 20;
/// Such a short one.
pub const SHORT_ITEM_BYTES: usize = 256;
/// Matching a run's targets against the fleet, in a [`Meter`](crate::template::Meter)'s units. It admits the most
/// terms that one target may have on 50,000 hosts.
pub const MAX_SELECTION_COST: u64 = 30_000_000;
/// The reason that a job, a run or a rule gives. Some quote a user's text, which may be long.
pub const MAX_REASON_BYTES: usize = 4 << 10;
/// The denied jobs of one run that one leader puts in the audit trail. A run may have a million.
pub const MAX_RECORDED_DENIALS: u32 = 10;
/// The keys and values of one transition. The rest of a commit is for the head and the guards.
pub const MAX_TRANSITION_BYTES: usize = 1_499_000;
/// The writes of one transition.
pub const MAX_TRANSITION_WRITES: usize = 100;
/// One argument, variable or shell text: Linux takes no more.
pub const MAX_ARGUMENT_BYTES: usize = (128 << 10) - 1;
/// Retries of one job.
pub const MAX_RETRIES: u32 = 1_000;
/// Times that a job may put itself back in the queue.
pub const MAX_REQUEUES: u32 = 100;
/// Locks of one step.
pub const MAX_LOCKS: usize = 32;
/// Holders of one lock.
pub const MAX_LOCK_LIMIT: u32 = 100_000;
/// Windows of each kind in one workflow.
pub const MAX_WINDOWS: usize = 32;
/// An idempotency key.
pub const MAX_KEY_BYTES: usize = 256;
/// Unfinished runs in the cluster.
pub const MAX_LIVE_RUNS: usize = 500_000;
/// Unfinished runs of runbooks that one viewer has started.
pub const MAX_CALLER_RUNS: usize = 500;
/// Schedules in the cluster.
pub const MAX_SCHEDULES: usize = 10_000;
/// Rules in the cluster.
pub const MAX_RULES: usize = 1_000;
/// Runs in one period of a rule's rate.
pub const MAX_RATE: usize = 100_000;
/// Runs in a chain in which each was started by a rule, for an event of the one before.
pub const MAX_DEPTH: u32 = 6;
/// An event's tag.
pub const MAX_TAG_BYTES: usize = 1_024;
/// An event's data.
pub const MAX_EVENT_BYTES: usize = 512 << 10;
/// Operations in one expansion of one template.
pub const MAX_TEMPLATE_FUEL: u64 = 200_000;
/// Operations in all the templates of one job, or of one submission.
pub const MAX_TEMPLATES_FUEL: u64 = 2_000_000;
/// The values that filters, tests and lookups go through, in all the templates of one job or of one submission. Text
/// counts by its length, and a value that is passed many times, as in a sort, counts many times.
pub const MAX_TEMPLATE_WORK: u64 = 10_000_000;
/// The engine's passes over nested macros, as it compiles one template.
pub const MAX_COMPILE_WORK: u64 = 2_000_000;
/// Once one request, job or reaction has cost the leader this much on its meter, no further template of it is begun.
pub const MAX_TASK_COST: u64 = 15_000_000;
/// The outputs of one step that are merged for a template: those gone through, and the distinct keys among them.
pub const MAX_MERGED_OUTPUTS: (usize, usize) = (2_000_000, 200_000);
/// Tokens in one template. No text that fits a run has more.
pub const MAX_TEMPLATE_TOKENS: usize = MAX_RUN_BYTES;
/// Operators, brackets and `elif` branches that follow each other with no comma between them.
pub const MAX_TEMPLATE_OPERATORS: usize = 65_536;
/// Levels of a template's tree. Each link of a chain such as `a + b + c` is one.
pub const MAX_TEMPLATE_DEPTH: usize = 16_384;
/// The arguments of one filter or test, together.
pub const MAX_TEMPLATE_OPERAND_BYTES: usize = 16 << 20;
/// The memory in which a leader keeps compiled templates.
pub const MAX_CACHED_TEMPLATE_BYTES: usize = 64 << 20;
/// The memory in which it keeps the parsed inputs and events of live runs.
pub const MAX_CACHED_INPUT_BYTES: usize = 128 << 20;
/// A list or map that a template builds: its text, and for each value in it one byte for each level of its depth.
pub const MAX_TEMPLATE_VALUE_BYTES: usize = 4 << 20;
/// The nesting of such a value. It is above what JSON text can bring.
pub const MAX_TEMPLATE_VALUE_DEPTH: usize = 150;
/// The items of a list that one of our own filters or methods makes.
pub const MAX_TEMPLATE_ITEMS: usize = 200_000;
/// The text of a regular expression.
pub const MAX_REGEX_BYTES: usize = 8 << 10;
/// Its compiled form, which grows with each counted repetition.
pub const MAX_COMPILED_REGEX_BYTES: usize = 1 << 20;
/// Its groups.
pub const MAX_REGEX_GROUPS: usize = 99;
/// The warnings that are given about one workflow.
pub const MAX_WARNINGS: usize = 20;

/// Content up to this size travels inside a request. Larger content is uploaded first.
pub const MAX_INLINE_CONTENT: usize = 16 << 10;
/// One uploaded file.
pub const MAX_UPLOAD_BYTES: u64 = 64 << 30;
/// One script, which a host keeps in memory.
pub const MAX_SCRIPT_BYTES: u64 = 16 << 20;
/// Output up to this size, per stream, rides in the attempt's record.
pub const MAX_INLINE_OUTPUT: usize = 2 << 10;
/// Later attempts than this put all output in blobs, which bounds a job's record.
pub const MAX_INLINE_ATTEMPT: u32 = 4;
/// One stored piece of output.
pub const MAX_OUTPUT_CHUNK: usize = 2 << 20;
/// The pieces of one stream that a host sends before the first is answered.
pub const MAX_OUTPUT_WINDOW: usize = 8;
/// The `key=value` lines that a job writes to `LEASEHAND_OUTPUT`, together.
pub const MAX_OUTPUTS_BYTES: usize = 16 << 10;
/// The explanation that an agent gives with a result.
pub const MAX_DETAIL_BYTES: usize = 512;

/// Notifiers in the cluster.
pub const MAX_NOTIFIERS: usize = 500;
/// One notifier, as JSON.
pub const MAX_NOTIFIER_BYTES: usize = 64 << 10;
/// The patterns in its `match`.
pub const MAX_NOTIFIER_TAGS: usize = 64;
/// The recipients of its mail.
pub const MAX_RECIPIENTS: usize = 50;
/// How old an event may get while a notifier's receiver fails, unless the notifier says otherwise.
pub const DEFAULT_GIVE_UP_AFTER: Duration = Duration::from_secs(86_400);
/// The most that it may say.
pub const MAX_GIVE_UP_AFTER: Duration = Duration::from_secs(7 * 86_400);
/// Retention spares no older event for a notifier, whatever keeps that from its work.
pub const MAX_NOTIFIER_HOLD: Duration = Duration::from_secs(8 * 86_400);

/// One secret's value.
pub const MAX_SECRET_BYTES: usize = 64 << 10;
/// The shortest value, and the shortest line of one that is masked by itself. Space at either end does not count.
pub const MIN_SECRET_BYTES: usize = 4;
/// The users that one secret names.
pub const MAX_SECRET_USERS: usize = 1_000;
/// Secrets of one job.
pub const MAX_JOB_SECRETS: usize = 100;
/// Their values together, which ride in the start order.
pub const MAX_JOB_SECRETS_BYTES: usize = 256 << 10;
/// Secrets in the cluster.
pub const MAX_SECRETS: usize = 10_000;
/// Their values and limits together, which the leader keeps in memory.
pub const MAX_ALL_SECRETS_BYTES: usize = 64 << 20;

/// Labels of one host.
pub const MAX_LABELS: usize = 128;
/// A host's facts, together.
pub const MAX_FACTS_BYTES: usize = 16 << 10;
/// Slots of one host.
pub const MAX_SLOTS: u32 = 4_096;
/// How far ssh sessions may take a host past its slots, so that one can get into a host that is full of stuck jobs.
pub const SPARE_SSH_SLOTS: usize = 64;
/// Users, the revoked ones included.
pub const MAX_USERS: usize = 100_000;
/// The text of one user's limits.
pub const MAX_LIMIT_BYTES: usize = 64 << 10;
/// The accounts, the tag patterns, and the groups of one user.
pub const MAX_LIMIT_ENTRIES: usize = 100;

/// Issuers in the cluster.
pub const MAX_ISSUERS: usize = 100;
/// One issuer, as JSON, with its keys and certificates.
pub const MAX_ISSUER_BYTES: usize = 256 << 10;
/// Its grants.
pub const MAX_GRANTS: usize = 500;
/// An ID token. With a signing request it must fit what a connection without a certificate may send.
pub const MAX_ID_TOKEN_BYTES: usize = 24 << 10;
/// A claim's name, a value that can match a grant, and a pattern for one.
pub const MAX_CLAIM_BYTES: usize = 512;
/// How long a login lasts, unless its issuer or grant says otherwise.
pub const DEFAULT_LOGIN_TTL: Duration = Duration::from_secs(8 * 3600);
/// The most that those may say.
pub const MAX_LOGIN_TTL: Duration = Duration::from_secs(7 * 86_400);
/// The age of a token, whatever its expiry. It bounds the time for which a used one must be remembered.
pub const MAX_ID_TOKEN_AGE: Duration = Duration::from_secs(86_400);
/// The logins of one user that are live, or whose tokens have yet to expire.
pub const MAX_USER_LOGINS: usize = 5_000;
/// Those of all users.
pub const MAX_LOGINS: usize = 200_000;
/// The places among [`MAX_USERS`] that no login takes, so that an admin can always add a user.
pub const USERS_KEPT_FREE: usize = 10_000;
/// The destinations of one tunnel.
pub const MAX_TUNNEL_DESTINATIONS: usize = 100;
/// The connections that are open in it at once.
pub const MAX_TUNNEL_CONNECTIONS: u32 = 256;

/// The extra variables of a playbook. Their values count towards [`MAX_RUN_BYTES`].
pub const MAX_PLAYBOOK_VARS: usize = 1_000;
pub const MAX_PLAYBOOK_TAGS: usize = 100;
/// The path of a playbook or its inventory in the project.
pub const MAX_PLAYBOOK_PATH_BYTES: usize = 1_024;
