"""Prints what a playbook does as lines of JSON, which are the output of a `playbook` step's job.

It shows as much of a result as Ansible's default does: all of a failure or a `debug`, and otherwise only the state.
Ansible censors the result of a task with `no_log` before any callback gets it.
"""

from __future__ import annotations

import json
import os
import sys
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from ansible.plugins.callback import CallbackBase

if TYPE_CHECKING:
    from ansible.executor.stats import AggregateStats
    from ansible.executor.task_result import CallbackTaskResult as Result
    from ansible.inventory.host import Host
    from ansible.playbook import Playbook
    from ansible.playbook.included_file import IncludedFile
    from ansible.playbook.play import Play
    from ansible.playbook.task import Task

DOCUMENTATION = """
name: leasehand_results
type: stdout
short_description: Results by host and task, as lines of JSON
description: Set up by Leasehand for the Ansible that it starts.
"""

MAX_TEXT = 32_000
MAX_NAME = 500
# A job's outputs may take 16 KiB, of which the playbook's own local tasks may use some.
MAX_FAILED_HOSTS_BYTES = 12_000
RUN_ONCE_ACTIONS = {"add_host", "pause"}


class CallbackModule(CallbackBase):
    CALLBACK_VERSION = 2.0
    CALLBACK_TYPE = "stdout"
    CALLBACK_NAME = "leasehand_results"

    def __init__(self) -> None:
        super().__init__()
        self.numbers: dict[str, int] = {}
        self.task_count = 0
        self.latest: dict[str, Task] = {}
        self.plays: list[Play] = []
        self.begun: set[str] = set()
        # The hosts of the present play that `serial` has not come to.
        self.waiting: set[str] = set()
        self.was_aborted = False

    def v2_playbook_on_start(self, playbook: Playbook) -> None:
        self.plays = playbook.get_plays()

    def v2_playbook_on_play_start(self, play: Play) -> None:
        variables = play.get_variable_manager().get_vars(play=play)
        matched = set(variables["ansible_play_hosts_all"])
        # The batch never has an implicit localhost, and is left over from the play before if nothing matches.
        batch = matched & {"localhost", *variables["ansible_play_batch"]}
        if play._uuid not in self.begun:
            self.begun.add(play._uuid)
            self.waiting = matched
            self.numbers.clear()
        self.waiting -= batch
        emit(event="play", name=clipped(play.get_name(), MAX_NAME), hosts=len(batch))

    def v2_playbook_on_no_hosts_remaining(self) -> None:
        self.was_aborted = True

    def v2_runner_on_start(self, host: Host, task: Task) -> None:
        self.latest[host.get_name()] = task
        self.report(host, task, "running")

    def v2_runner_on_ok(self, result: Result) -> None:
        self.conclude(result, "changed" if result.is_changed() else "ok")

    def v2_runner_on_failed(self, result: Result, ignore_errors: bool = False) -> None:
        self.was_aborted |= not ignore_errors and fails_every_host(result._task)
        self.conclude(result, "ignored" if ignore_errors else "failed")

    def v2_runner_on_unreachable(self, result: Result) -> None:
        self.was_aborted |= not result._task.ignore_unreachable and fails_every_host(result._task)
        self.conclude(result, "unreachable")

    def v2_runner_on_skipped(self, result: Result) -> None:
        self.conclude(result, "skipped")

    def v2_playbook_on_include(self, included_file: IncludedFile) -> None:
        for host in included_file._hosts:
            self.report(host, included_file._task, "ok")

    def v2_runner_item_on_ok(self, result: Result) -> None:
        self.note_item(result, "changed" if result.is_changed() else "ok")

    def v2_runner_item_on_failed(self, result: Result) -> None:
        self.note_item(result, "failed")

    def v2_runner_item_on_skipped(self, result: Result) -> None:
        self.note_item(result, "skipped")

    def v2_runner_on_async_poll(self, result: Result) -> None:
        # A poll is a task of its own, which no playbook has.
        self.report(result._host, self.latest[result._host.get_name()], "running", "polled, and not finished yet")

    def v2_runner_retry(self, result: Result) -> None:
        self.report(result._host, result._task, "running", f"try {result._result.get('attempts')} did not succeed")

    def v2_on_file_diff(self, result: Result) -> None:
        parts = result._result.get("results", []) if result._task.loop else [result._result]
        text = "".join(self._get_diff(part["diff"]) for part in parts if part.get("diff") and part.get("changed"))
        if text.strip():
            self.report(result._host, result._task, "running", text.rstrip())

    def v2_playbook_on_stats(self, stats: AggregateStats) -> None:
        for host in sorted(stats.processed):
            counts = stats.summarize(host)
            counts["failed"] = counts.pop("failures")
            emit(event="recap", host=host, **counts)
        outputs = f"changed={'true' if any(stats.changed.values()) else 'false'}\n"
        failed = {host for counts in (stats.failures, stats.dark) for host, count in counts.items() if count}
        names = ",".join(sorted(failed | self.waiting))
        # Without this output the leader takes it that no host has finished.
        if failed and not self.was_aborted and len(self.begun) == len(self.plays):
            outputs += f"failed_hosts={names}\n" if len(names.encode()) <= MAX_FAILED_HOSTS_BYTES else ""
        with open(os.environ["LEASEHAND_OUTPUT"], "a", encoding="utf-8") as file:
            file.write(outputs)

    def conclude(self, result: Result, state: str) -> None:
        # A loop's items have been reported one by one.
        has_items = result._task.loop is not None and isinstance(result._result.get("results"), list)
        self.report(result._host, result._task, state, "" if has_items else self.details(result, state))

    def note_item(self, result: Result, state: str) -> None:
        item, details = self._get_item_label(result._result), self.details(result, state)
        # The host knows to mask a secret as JSON spells it, and not as Python does.
        label = clipped(item if isinstance(item, str) else json.dumps(item, ensure_ascii=False, default=str), MAX_NAME)
        self.report(result._host, result._task, "running", f"item {label}: {state}" + (details and f": {details}"))

    def details(self, result: Result, state: str) -> str:
        self._handle_warnings(result._result)
        if state in ("ok", "changed", "skipped") and not self._run_is_verbose(result):
            return ""
        self._clean_results(result._result, result._task.action)
        repeats = {f"{key}_lines" for key in result._result}
        values = {key: value for key, value in result._result.items() if key not in repeats}
        return str(self._dump_results(values, indent=None)).strip()

    def report(self, host: Host, task: Task, state: str, message: str = "") -> None:
        if task._uuid not in self.numbers:
            self.task_count += 1
            self.numbers[task._uuid] = self.task_count
        said = {"message": clipped(message, MAX_TEXT)} if message else {}
        name = clipped(task.get_name(), MAX_NAME)
        emit(event="task", number=self.numbers[task._uuid], name=name, host=host.get_name(), state=state, **said)


def fails_every_host(task: Task) -> bool:
    """Ansible then stops the other hosts too, but neither counts them as failed nor always says so."""
    return bool(task.any_errors_fatal or task.run_once) or task.action.rpartition(".")[2] in RUN_ONCE_ACTIONS


def emit(**fields: object) -> None:
    # Ansible's own display leaves a pipe's output in a buffer.
    sys.stdout.write(json.dumps(fields, ensure_ascii=False) + "\n")
    sys.stdout.flush()


def clipped(text: str, limit: int) -> str:
    """Never cuts through a secret, whose start the host would not know to mask."""
    if len(text) <= limit:
        return str(text)
    while True:
        starts = [text.find(secret, max(0, limit - len(secret) + 1), limit + len(secret) - 1) for secret in secrets()]
        if max(starts, default=-1) < 0:
            return text[:limit] + " [cut short]"
        limit = min(start for start in starts if start >= 0)


@cache
def secrets() -> set[str]:
    """Each line of whatever may be one, as it is and as JSON spells it."""
    vault = Path(os.environ.get("ANSIBLE_VAULT_PASSWORD_FILE", ""))
    values = [*os.environ.values(), vault.read_text(errors="replace") if vault.is_file() else ""]
    lines = {line.strip() for value in values for line in value.splitlines()} - {""}
    return lines | {json.dumps(line, ensure_ascii=False)[1:-1] for line in lines}
