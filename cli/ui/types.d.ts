// The shapes of what the server sends. Only the type checker reads this file.

type Child = Node | string | number | null | undefined | false | Child[];
type Time = string;
type Stream = "stdout" | "stderr";

/** What a page is given. The signal fires when the user leaves it. */
interface Visit {
  root: HTMLElement;
  params: URLSearchParams;
  signal: AbortSignal;
  me: Me | null;
}

interface Me {
  user: string;
  version: string;
  rights: { role: string; own_runs: boolean } | null;
  limited: boolean;
}

interface Page {
  path: string;
  title: string;
  key: string;
  show: (visit: Visit) => void;
  /** For an address that goes on with an id or a name. */
  showOne?: (visit: Visit, named: string) => void;
  isFor?: (me: Me) => boolean;
}

interface Contact {
  /** "live", "slow", "cut", "gone" or "signed_out". */
  state: string;
  why: string;
}

interface Column<T> {
  title: Child;
  /** A CSS track size. */
  width: string;
  cell: (row: T) => Child;
}

interface Status {
  controllers: { id: string; address: string; leader: boolean; version: string; since: Time }[];
  store: { kind: string; healthy: boolean; problems: string[]; size_bytes: number; used_bytes: number };
  blobs: { healthy: boolean; problem: string | null };
}

interface BriefHost {
  name: string;
  state: string;
  labels: Record<string, string>;
  os: string | null;
  via: string[];
  slots: number;
  running: number;
  since: Time;
  conflict: boolean;
  warnings: string[];
}

interface Host extends Omit<BriefHost, "os" | "conflict"> {
  facts: Record<string, string>;
  controller: string | null;
  conflict: string | null;
}

interface Claimant {
  run: string;
  host: string | null;
  since: Time;
  last_output: string | null;
  last_output_at: Time | null;
}

interface Wait {
  text: string;
  until: Time | null;
  blockers: Claimant[];
  remedy: string | null;
}

interface Explanation {
  jobs: number;
  hosts: string[];
  chain: Wait[];
}

interface Run {
  id: string;
  state: string;
  reason: string | null;
  name: string;
  target: string;
  user: string;
  schedule: string | null;
  rule: string | null;
  submitted_at: Time;
  started_at: Time | null;
  finished_at: Time | null;
  hosts: number;
  batches: number;
  counts: Record<string, number>;
  waiting_for: Wait | null;
  stages: Stage[];
  rollback: Rollback | null;
  paused: boolean;
  left_out: string[];
  left_out_count: number;
  parent: string | null;
  resumes: string | null;
  rolls_back: string | null;
  owner: string | null;
  runbook: string | null;
  runbook_version: number | null;
  approvals: Approval[];
  recorded: boolean;
}

interface Approval {
  kind: string;
  name: string;
  state: string;
  by: string[];
  count: number;
  approved_by: string[];
  digest: string | null;
  expires_at: Time | null;
}

interface Stage {
  id: string;
  state: string;
  needs: string[];
  reason: string | null;
  hosts: number;
  batches: number;
  jobs: Record<string, number>;
  started_at: Time | null;
  finished_at: Time | null;
  rollback: Rollback | null;
}

interface Rollback {
  running: boolean;
  rolled_back: number;
  not_rolled_back: number;
  not_rolled_back_hosts: string[];
}

/** A stage's cell in the graph. */
interface Spot {
  column: number;
  row: number;
}

type Span = [started: number, finished: number | null, state: string];
/** The host is empty if none has had the job. */
type BriefJob = [key: string, host: string, state: string, attempts: Span[], remark?: "ignored" | "waiting"];

interface Step {
  index: number;
  id: string;
  stage: string;
  phase: string;
}

interface Grid {
  steps: Step[];
  jobs: BriefJob[];
  settled: boolean;
}

/** One host of a run, with its jobs by the index of their step. */
interface Lane {
  host: string;
  jobs: BriefJob[];
  cells: Map<number, BriefJob[]>;
}

interface Attempt {
  id: string;
  number: number;
  host: string;
  state: string;
  detail: string;
  exit_code: number | null;
  started_at: Time;
  finished_at: Time | null;
  sizes: Record<Stream, number> | null;
}

interface Job {
  host: string;
  step: string;
  stage: string | null;
  phase: string;
  ignored: boolean;
  playbook: boolean;
  item: unknown;
  state: string;
  detail: string;
  outputs: Record<string, string> | null;
  attempts: Attempt[];
}

interface TaskEvent {
  event: string;
  number: number;
  name: string;
  host: string;
  state: string;
  message: string | null;
}

interface LockStatus {
  name: string;
  run_lock: boolean;
  limit: number;
  holders: Claimant[];
  holder_count: number;
  waiters: Claimant[];
  waiter_count: number;
}

interface Trigger {
  name: string;
  target: string;
  author: string;
  owner: string;
  expires_at: Time | null;
  runbook: string | null;
  paused: boolean;
  timeout_ms: number | null;
  live_runs: number;
  last_run: string | null;
}

interface Schedule extends Trigger {
  cron: string | null;
  every_ms: number | null;
  timezone: string;
  overlap: string;
  next: Time[];
  skipped: number;
  missed: number;
  last_state: string | null;
  last_success_at: Time | null;
  problem: string | null;
}

interface Rule extends Trigger {
  match: string;
  when: string | null;
  from: string[];
  concurrency: number;
  rate: string | null;
  backlog: number;
  backlog_capped: boolean;
  waiting_for: string | null;
  started: number;
  failed: number;
  last_error: string | null;
}

interface Logged {
  seq: number;
  time: Time;
  tag: string;
  source: string;
  data: string;
  cut: boolean;
}

interface BriefRunbook {
  name: string;
  description: string;
  version: number;
  owner: string;
  approvers: string[] | null;
  problem: string | null;
  input_names: string[];
}

interface Runbook extends BriefRunbook {
  inputs: RunbookInput[];
  definition: string[];
}

interface RunbookInput {
  name: string;
  kind: string;
  description: string;
  required: boolean;
  default: string | null;
  choices: string[];
  pattern: string;
  min: number | null;
  max: number | null;
  within: string;
}

interface SomeHosts {
  names: string[];
  count: number;
}

interface Plan extends Record<"hosts" | "offline" | "draining" | "left_out", SomeHosts> {
  batches: number;
  stages: { id: string; needs: string[]; hosts: SomeHosts; batches: number; is_some: boolean; when: string }[];
  steps: { id: string; stage: string; command: string; notes: string[] }[];
  approvals: Approval[];
}

interface Titled {
  title: string;
  lines: string[];
}

interface Review {
  run: Run;
  head: [label: string, text: string][];
  sections: Titled[];
  withheld: number;
  changes: { since: string; parts: Titled[] } | null;
}

interface Notifier {
  name: string;
  receiver: string;
  match: string[];
  when: string | null;
  author: string;
  state: string;
  backlog: number;
  backlog_capped: boolean;
  delivered: number;
  given_up: number;
  retry_at: Time | null;
  last_error: string | null;
  last_delivered_at: Time | null;
  deliveries: { time: Time; state: string; events: number; attempts: number; detail: string }[];
  warnings: string[];
}

interface AuditEntry {
  seq: number;
  time: Time;
  who: string;
  action: string;
  where: string;
  detail: string;
  denied: boolean;
}

/** What each change answers. */
interface Changes extends Record<"retry" | "pause" | "resume" | "start" | "approve" | "reject", { run: string }> {
  cancel: unknown;
  "cancel-after-batch": unknown;
  rollback: { run: string; warnings: string[] };
  plan: Plan;
  logout: unknown;
}

/** What each read answers. */
interface Answers {
  me: Me;
  status: Status;
  hosts: BriefHost[];
  host: Host;
  runs: Run[];
  run: Run;
  why: Explanation[];
  grid: Grid;
  job: Job;
  output: { skipped: number; pieces: { dropped: number; data: string }[]; next: number; more: boolean };
  results: { events: TaskEvent[]; next: number; more: boolean; gap: boolean };
  locks: LockStatus[];
  schedules: Schedule[];
  rules: Rule[];
  events: { events: Logged[]; from: number; through: number };
  undo: { steps: boolean; stages: string[] };
  recording: { lines: string; next: number };
  runbooks: BriefRunbook[];
  runbook: Runbook;
  "host-names": [name: string, state: string][];
  approvals: { runs: Run[]; count: number };
  review: Review;
  notifiers: Notifier[];
  audit: { entries: AuditEntry[]; has_earlier: boolean };
  "audit-entry": AuditEntry & { run: string | null; data?: string | null; definition?: string | null };
}
