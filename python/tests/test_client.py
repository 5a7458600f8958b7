"""Tries the installed package against a real cluster.

`tests/tests/sdks.rs` starts that, with the hosts h1 and h2, and runs this in an empty directory that the hosts share.
"""

import asyncio
import gc
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import leasehand

COMMAND = Path(sys.executable).with_name("leasehand")
GATE = "until [ -e gate ]; do sleep 0.05; done"


def children():
    return {int(pid) for file in Path("/proc/self/task").glob("*/children") for pid in file.read_text().split()}


class Case(unittest.TestCase):
    def setUp(self):
        self.addCleanup(os.chdir, os.getcwd())
        self.dir = tempfile.mkdtemp()
        os.chdir(self.dir)
        before = children()
        self.client = leasehand.Client()
        self.addCleanup(self.client.close)
        (self.bridge,) = children() - before

    def gated(self):
        return self.client.run("h1", shell=f"echo before; {GATE}; echo after", cwd=self.dir, detach=True)


def until_output(updates):
    return next(update for update in updates if isinstance(update, leasehand.Output))


def text_of(updates):
    return "".join(update.text for update in updates if isinstance(update, leasehand.Output))


class Commands(Case):
    def test_arguments_reach_the_job_as_they_are(self):
        words = ["{{ host.name }}", "--shell=x", "", "a b", "é\n", "@x", "--", "$HOME"]
        run = self.client.run(["h1", "h2"], ["printf", "%s|", *words], timeout=timedelta(minutes=1)).check()
        self.assertEqual(
            [(job.host, job.stdout) for job in run.jobs], [(h, "|".join(words) + "|") for h in ("h1", "h2")]
        )
        self.assertLessEqual(run.submitted_at, run.finished_at)
        self.assertEqual(pickle.loads(pickle.dumps(run)), self.client.show(run.id))

    def test_a_failure_is_a_result_and_hosts_that_never_ran_have_jobs(self):
        run = self.client.run("all", shell='echo "$WHY" >&2; exit 3', env={"WHY": "a=b"}, batch=1)
        self.assertEqual(
            [(job.state, job.exit_code, job.stderr) for job in run.jobs],
            [("failed", 3, "a=b\n"), ("skipped", None, "")],
        )
        with self.assertRaisesRegex(leasehand.RunFailedError, "h1: exit code 3, after 'a=b'") as raised:
            run.check()
        self.assertEqual(pickle.loads(pickle.dumps(raised.exception)).run, run.id)

    def test_a_job_has_all_of_its_attempts(self):
        run = self.client.run("h1", ["false"], retries=2, retry_delay=0.01)
        self.assertEqual((run.jobs[0].attempts, run), (3, self.client.show(run)))

    def test_bytes_pass_both_ways_and_a_cut_is_marked(self):
        data, pieces = bytes(range(256)) * 12_000, []
        Path("input").write_bytes(data)
        for stdin in (data, Path("input")):
            pieces.clear()
            job = self.client.run("h1", ["cat"], stdin=stdin, on_output=lambda output: pieces.append(output.data)).jobs[
                0
            ]
            self.assertEqual(b"".join(pieces), data)
            self.assertTrue(job.truncated and len(job.stdout_bytes) == 1 << 20 and data.startswith(job.stdout_bytes))

    def test_a_character_that_spans_two_pieces_stays_whole(self):
        updates = self.client.follow(
            self.client.run("h1", shell=f"printf 'a\\303'; {GATE}; printf '\\251'", cwd=self.dir, detach=True)
        )
        self.assertEqual(until_output(updates).text, "a")
        Path("gate").touch()
        self.assertEqual(text_of(updates), "é")

    def test_callbacks_fire_while_the_job_runs(self):
        kinds, ticks = [], []

        def tick(progress):
            ticks.append(progress)
            Path("gate").touch()

        run = self.client.run(
            "h1",
            shell=GATE,
            cwd=self.dir,
            timeout=600,
            progress=0.05,
            on_progress=tick,
            on_event=lambda event: kinds.append(event.kind),
        )
        self.assertEqual((run.ok, kinds[0], kinds[-1]), (True, "run/submitted", "run/finished"))
        self.assertEqual((ticks[0].host, round((ticks[0].spent + ticks[0].left).total_seconds())), ("h1", 600))

    def test_a_run_outlives_its_follower_until_it_is_cancelled(self):
        run = self.gated()
        with self.assertRaises(ZeroDivisionError):
            self.client.follow(run, on_output=lambda _: 1 / 0)
        self.assertIn(run.id, [live.id for live in self.client.runs(state=["running"], since=3600)])
        self.assertTrue(self.client.cancel(run.id[:8]))
        self.assertEqual((self.client.wait(run).state, self.client.cancel(run)), ("cancelled", False))

    def test_an_unread_stream_holds_up_no_other_call(self):
        unread = self.client.follow(self.client.run("h1", ["head", "-c", "30000000", "/dev/zero"], detach=True))
        first = until_output(unread)
        with ThreadPoolExecutor(8) as pool:
            said = pool.map(lambda n: self.client.run("h2", ["echo", str(n)]).jobs[0].stdout, range(32))
            self.assertEqual(list(said), [f"{n}\n" for n in range(32)])
        self.assertEqual(len(first.text) + len(text_of(unread)), 30_000_000)


class Files(Case):
    def test_paths_start_at_the_directory_of_the_call(self):
        os.mkdir("below")
        os.chdir("below")
        Path("job.sh").write_text('echo "$1"')
        Path("hosts").write_text("h2\n")
        inputs = {"names": {"type": "list"}, "on": {"type": "boolean"}}
        steps = [{"script": ["job.sh", "{{ item }} {{ inputs.on }}"], "loop": "{{ inputs.names }}"}]
        run = self.client.apply(
            {"inputs": inputs, "steps": steps}, hosts="@hosts", inputs={"names": ["a,b", "😀"], "on": False}
        )
        self.assertEqual(
            [(job.host, job.item, job.stdout) for job in run.jobs],
            [("h2", "a,b", "a,b false\n"), ("h2", "😀", "😀 false\n")],
        )

    def test_a_mapping_keeps_its_modes_and_characters(self):
        Path("file").touch()
        steps = [
            {"sync": {"src": "file", "dest": f"{self.dir}/copy", "mode": 0o640}},
            {"run": ["echo", "\x7f\x85\uffff{{ inputs.n }}"]},
        ]
        run = self.client.apply({"inputs": {"n": 1}, "stages": [{"hosts": "h1", "steps": steps}]}, inputs={"n": None})
        self.assertEqual((Path("copy").stat().st_mode & 0o7777, run.jobs[1].stdout), (0o640, "\x7f\x85\uffff1\n"))

    def test_a_sync_warns_of_what_it_leaves_out(self):
        os.mkdir("tree")
        os.mkfifo("tree/pipe")
        with self.assertWarnsRegex(UserWarning, "tree/pipe"):
            self.client.sync("tree", "h1", f"{self.dir}/copy")

    def test_a_command_needs_no_working_directory(self):
        os.rmdir(self.dir)
        self.assertEqual(self.client.run("h1", ["echo", "a@b"], env={"A": "@"}).jobs[0].stdout, "a@b\n")
        with self.assertRaisesRegex(leasehand.InvalidError, "current directory"):
            self.client.hosts("@hosts")

    def test_a_runbook_starts_once_for_a_key(self):
        Path("book.yaml").write_text(
            "{name: book, workflow: {hosts: h1, inputs: {n: {choices: [1, 2]}}, steps: [{run: [echo, '{{ inputs.n }}']}]}}"
        )
        subprocess.run([COMMAND, "runbook", "add", "book.yaml"], check=True, capture_output=True)
        first, again = (self.client.start("book", inputs={"n": 2}, key=self.dir) for _ in range(2))
        self.assertEqual((again.id, again.jobs[0].stdout), (first.id, "2\n"))
        with self.assertRaises(leasehand.ConflictError):
            self.client.start("book", inputs={"n": 1}, key=self.dir)

    def test_a_tree_goes_there_and_back(self):
        os.mkdir("tree")
        for name in ("kept", "left.log"):
            Path("tree", name).write_text(name)
        there = Path("there").absolute()
        changed = [
            self.client.sync("tree", "h[1:1]", there, exclude="*.log", mode=0o640).jobs[0].changed for _ in range(2)
        ]
        self.assertEqual((changed, (there / "kept").stat().st_mode & 0o777), ([True, False], 0o640))
        run = self.client.fetch("all", there, "back")
        self.assertEqual([os.listdir(job.fetched) for job in run.jobs], [["kept"], ["kept"]])
        missing = self.client.fetch("h1", there / "missing", "back").jobs[0]
        self.assertEqual((missing.state, missing.fetched, "missing" in missing.stderr), ("failed", None, True))


class Errors(Case):
    def test_each_refusal_has_its_type_and_makes_no_run(self):
        client, invalid = self.client, leasehand.InvalidError
        Path("bad.yaml").write_text("hosts: h1\nsteps:\n  - rnu: [id]\n")
        newest = client.run("h1", ["true"]).id
        for kind, text, call in [
            (invalid, "shell=", lambda: client.run("h1", "uname -r")),
            (invalid, "either", lambda: client.run("h1", [])),
            (invalid, "empty", lambda: client.run([], ["id"])),
            (invalid, "begin with", lambda: client.run("--shell=id", ["id"])),
            (invalid, "--timeout", lambda: client.run("h1", ["id"], timeout="soon")),
            (invalid, "timeout", lambda: client.run("h1", ["id"], timeout=float("nan"))),
            (invalid, "--user is empty", lambda: client.run("h1", ["id"], user="")),
            (invalid, "Unicode", lambda: client.run("h1", ["\udcff"])),
            (invalid, "64 MiB", lambda: client.run("h1", ["cat"], stdin=bytes((64 << 20) + 1))),
            (invalid, "progress", lambda: client.run("h1", ["id"], progress="soon", on_progress=print)),
            (invalid, "detach", lambda: client.run("h1", ["id"], detach=True, on_output=print)),
            (invalid, "bad.yaml:3:5", lambda: client.apply("bad.yaml")),
            (invalid, "colon", lambda: client.sync("bad.yaml", "h1:/etc", "/x")),
            (invalid, "empty", lambda: client.sync("", "h1", "/x")),
            (invalid, "0o1204", lambda: client.sync("bad.yaml", "h1", f"{self.dir}/copy", mode=644)),
            (invalid, "rsync", lambda: client.sync(self.dir, "h1", f"{self.dir}/copy/", delete=True)),
            (invalid, "reserved", lambda: client.emit("run/x")),
            (invalid, "JSON", lambda: client.emit("a/b", {1, 2})),
            (TypeError, "timeuot", lambda: client.run("h1", ["id"], timeuot=1)),
            (TypeError, "NoneType", lambda: client.run("h1", ["rm", None])),
            (TypeError, "NoneType", lambda: client.run("h1", ["id"], env={"A": None})),
            (TypeError, "AsyncClient", lambda: client.run("h1", ["id"], on_output=asyncio.sleep)),
            (leasehand.NotFoundError, "nowhere", lambda: client.start("nowhere")),
            (leasehand.FullError, "2", lambda: client.run("all", ["id"], max_hosts=1)),
            (leasehand.ProfileError, "nowhere", lambda: leasehand.Client(profile="nowhere")),
        ]:
            with self.subTest(text), self.assertRaisesRegex(kind, text):
                call()
        self.assertEqual(client.runs(limit=1)[0].id, newest)

    def test_a_viewer_is_denied_and_a_closed_port_is_unavailable(self):
        subprocess.run(
            [COMMAND, "user", "add", "vic", "--role", "viewer", "--out", "vic"], check=True, capture_output=True
        )
        with leasehand.Client(profile="vic") as viewer, self.assertRaises(leasehand.DeniedError):
            viewer.run("h1", ["id"])
        with socket.socket() as closed, self.assertRaises(leasehand.UnavailableError):
            closed.bind(("127.0.0.1", 0))
            leasehand.Client(controllers=f"127.0.0.1:{closed.getsockname()[1]}", patience=0.2)


class Processes(Case):
    def test_calls_share_one_connection(self):
        def connections():
            established = {f"socket:[{line.split()[9]}]" for line in Path("/proc/net/tcp").read_text().splitlines()[1:]}
            return {
                os.path.realpath(fd).rsplit("/")[-1] for fd in Path(f"/proc/{self.bridge}/fd").iterdir()
            } & established

        self.client.hosts()
        first = connections()
        for _ in range(10):
            self.client.run("h1", ["true"]).check()
        self.assertEqual((len(first), connections()), (1, first))

    def test_a_forked_child_has_its_own_calls_and_leaves_the_parents_alone(self):
        updates = self.client.follow(self.gated())
        until_output(updates)
        if (child := os.fork()) == 0:
            try:
                with self.assertRaises(leasehand.DisconnectedError):
                    next(updates)
                self.assertEqual(self.client.run("h2", ["echo", "child"]).jobs[0].stdout, "child\n")
                self.client.close()
                os._exit(0)
            finally:
                os._exit(1)
        self.assertEqual(os.waitpid(child, 0)[1], 0)
        Path("gate").touch()
        self.assertEqual((text_of(updates), self.bridge in children()), ("after\n", True))

    def test_a_killed_bridge_fails_its_calls_and_is_replaced(self):
        def kill(_):
            os.kill(self.bridge, signal.SIGKILL)
            os.waitid(os.P_PID, self.bridge, os.WEXITED | os.WNOWAIT)

        with self.assertRaises(leasehand.DisconnectedError) as raised:
            self.client.run("h1", shell=f"echo before; {GATE}", cwd=self.dir, on_output=kill)
        Path("gate").touch()
        self.assertEqual(self.client.wait(raised.exception.run).check().jobs[0].stdout, "before\n")

    def test_no_process_outlives_its_client(self):
        leasehand.Client().hosts()
        gc.collect()
        self.client.close()
        self.assertEqual(children(), set())
        with self.assertRaisesRegex(leasehand.InvalidError, "closed"):
            self.client.hosts()

    def test_importing_loads_neither_asyncio_nor_a_thread(self):
        check = (
            "import leasehand, sys, threading; assert 'asyncio' not in sys.modules and threading.active_count() == 1"
        )
        subprocess.run([sys.executable, "-c", check], check=True)


class Async(Case):
    def test_streams_callbacks_and_cancelled_tasks(self):
        async def main():
            async with leasehand.AsyncClient() as client:
                run, begun, pieces = self.gated(), asyncio.Event(), []

                async def take(output):
                    pieces.append(output.text)
                    begun.set()

                task = asyncio.create_task(client.follow(run, on_output=take))
                await begun.wait()
                task.cancel()
                await asyncio.wait([task])
                self.assertEqual(((await client.show(run)).state, pieces), ("running", ["before\n"]))
                Path("gate").touch()
                self.assertEqual(text_of([update async for update in client.follow(run)]), "before\nafter\n")

                events = client.events("async/*", follow=True)
                number = await client.emit("async/one", {"n": [1]})
                event = await anext(events)
                self.assertEqual((event.seq, event.kind, event.data), (number, "emitted", {"n": [1]}))
                await events.aclose()
                large = await client.run("h1", ["cat"], stdin="x" * 900_000)
                self.assertEqual(large.jobs[0].stdout, "x" * 900_000)
                with self.assertRaises(leasehand.NotFoundError):
                    await client.start("nowhere")

        asyncio.run(main())


if __name__ == "__main__":
    unittest.main()
