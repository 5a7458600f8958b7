"""Runs a program on Leasehand hosts through the gRPC API, and prints its output. Ctrl-C cancels the run.

docs/api.md says how to generate the stubs that this imports.
"""

import argparse
import itertools
import os
import signal
import sys
import threading
import time
import tomllib
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import grpc
from leasehand.v1 import run_pb2, runs_api_pb2, workflow_pb2
from leasehand.v1.runs_api_pb2_grpc import RunsStub

# Every controller's certificate has this name, whatever its address.
CONTROLLER_NAME = "controller.leasehand.internal"
# Seconds. A request id makes repeats safe for a minute, so all tries of a call must fit in that.
CALL_TIMEOUT = 10
PATIENCE = 30
PASSING_FAULTS = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)

Answer = TypeVar("Answer")


class Cluster:
    """The controllers of a profile, any of which can serve any call."""

    def __init__(self, profile: Path) -> None:
        credentials = grpc.ssl_channel_credentials(
            root_certificates=(profile / "ca.pem").read_bytes(),
            private_key=(profile / "key.pem").read_bytes(),
            certificate_chain=(profile / "cert.pem").read_bytes(),
        )
        options = [
            ("grpc.ssl_target_name_override", CONTROLLER_NAME),
            ("grpc.keepalive_time_ms", 10_000),
            ("grpc.http2.max_pings_without_data", 0),
            ("grpc.max_reconnect_backoff_ms", 2_000),
        ]
        listed = tomllib.loads((profile / "profile.toml").read_text(encoding="utf-8-sig")).get("controllers")
        channels = [grpc.secure_channel(address, credentials, options) for address in listed or ["127.0.0.1:7410"]]
        self._stubs = itertools.cycle([RunsStub(channel) for channel in channels])
        self._runs = next(self._stubs)
        self._failing_since: float | None = None

    def answered(self) -> None:
        """Notes that a controller serves, so that the next fault gets our whole patience."""
        self._failing_since = None

    def call(self, attempt: Callable[[RunsStub], Answer]) -> Answer:
        """Makes a call, and repeats it at the next controller while none answers."""
        self._failing_since = None
        while True:
            try:
                return attempt(self._runs)
            except grpc.RpcError as error:
                since = self._failing_since = self._failing_since or time.monotonic()
                if error.code() not in PASSING_FAULTS or time.monotonic() - since > PATIENCE:
                    raise
            self._runs = next(self._stubs)
            time.sleep(0.5)


def submit(cluster: Cluster, target: str, argv: list[str]) -> str:
    """Returns the id of a new run."""
    step = workflow_pb2.Step(id="run", exec=workflow_pb2.Exec(argv=argv))
    workflow = workflow_pb2.Workflow(hosts=target, steps=[step])
    request = runs_api_pb2.SubmitRequest(workflow=workflow, request_id=uuid.uuid4().hex)
    answer: runs_api_pb2.SubmitResponse = cluster.call(lambda runs: runs.Submit(request, timeout=CALL_TIMEOUT))
    return answer.run


def cancel(cluster: Cluster, run: str) -> None:
    """Tells a run to stop. Its end comes through `follow`."""
    request = runs_api_pb2.CancelRequest(run=run, request_id=uuid.uuid4().hex)
    cluster.call(lambda runs: runs.Cancel(request, timeout=CALL_TIMEOUT))


def follow(cluster: Cluster, run: str) -> run_pb2.Run:
    """Copies a run's output to ours, with no gap or repeat if the stream breaks, and returns the run as it ended."""
    after_seq = 0
    positions: dict[tuple[str, int], runs_api_pb2.Position] = {}

    def resume(runs: RunsStub) -> run_pb2.Run:
        nonlocal after_seq
        request = runs_api_pb2.FollowRequest(run=run, after_seq=after_seq, positions=positions.values())
        stream = runs.Follow(request)
        if stream.initial_metadata():
            cluster.answered()
        update: runs_api_pb2.FollowResponse
        for update in stream:
            if update.HasField("output"):
                chunk = update.output
                write(chunk)
                positions[chunk.attempt, chunk.stream] = runs_api_pb2.Position(
                    attempt=chunk.attempt, stream=chunk.stream, offset=chunk.offset + len(chunk.data)
                )
            elif update.HasField("event"):
                event, job = update.event, update.event.job
                after_seq = event.seq
                if event.kind == run_pb2.EVENT_KIND_JOB_FINISHED:
                    print(f"{job.host}: {run_pb2.JobState.Name(job.state)}", file=sys.stderr)
                    for ended in itertools.product([attempt.id for attempt in job.attempts], run_pb2.Stream.values()):
                        positions.pop(ended, None)
                elif event.kind == run_pb2.EVENT_KIND_RUN_FINISHED:
                    return event.run
        sys.exit(f"error: the stream ended before run {run} did")

    return cluster.call(resume)


def write(chunk: run_pb2.Chunk) -> None:
    if chunk.dropped:
        print(f"[{chunk.dropped} bytes dropped]", file=sys.stderr)
    out = sys.stderr.buffer if chunk.stream == run_pb2.STREAM_STDERR else sys.stdout.buffer
    out.write(chunk.data)
    out.flush()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    profile = os.environ.get("LEASEHAND_PROFILE") or Path.home() / ".config/leasehand"
    parser.add_argument("--profile", type=Path, default=profile, help="your identity (default: %(default)s)")
    parser.add_argument("target", help="which hosts, such as role=web")
    parser.add_argument("argv", nargs="+", help="the program and its arguments, after --")
    args = parser.parse_args()
    try:
        cluster = Cluster(args.profile)
    except (OSError, tomllib.TOMLDecodeError) as error:
        sys.exit(f"error: cannot read the profile {args.profile}: {error}")
    try:
        run = submit(cluster, args.target, args.argv)
        # The handler interrupts `follow`, which may hold gRPC's locks, so the call is left to another thread.
        signal.signal(signal.SIGINT, lambda *_: threading.Thread(target=cancel, args=(cluster, run)).start())
        print(f"run {run}", file=sys.stderr)
        ended = follow(cluster, run)
    except grpc.RpcError as error:
        sys.exit(f"error: {error.code().name}: {error.details()}")
    print(run_pb2.RunState.Name(ended.state), file=sys.stderr)
    return 0 if ended.state == run_pb2.RUN_STATE_SUCCEEDED else 1


if __name__ == "__main__":
    sys.exit(main())
