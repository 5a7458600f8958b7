"""Ends the async tasks whose job ids are its arguments, with all their processes. It must parse on Python 3.6.

Such a task is a daemon, and the session that started it has ended. So a cancel of that session cannot reach it.
"""

import os
import signal
import sys
import time
from typing import Dict, Set

GRACE_SECONDS = 2


def processes_of(jobs: Set[bytes]) -> Set[int]:
    found: Set[int] = set()
    parents: Dict[int, int] = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        try:
            with open(f"/proc/{pid}/cmdline", "rb") as cmdline, open(f"/proc/{pid}/stat", "rb") as stat:
                words = cmdline.read().split(b"\0")
                parents[pid] = int(stat.read().rpartition(b")")[2].split()[1])
        except (OSError, IndexError):
            continue
        if any(word.endswith(b"async_wrapper.py") and job in jobs for word, job in zip(words, words[1:])):
            found.add(pid)
    while True:
        children = {pid for pid, parent in parents.items() if parent in found} - found
        if not children:
            return found
        found |= children


def send(pids: Set[int], number: int) -> Set[int]:
    """Returns those that got the signal."""
    reached = set()
    for pid in pids:
        try:
            os.kill(pid, number)
        except OSError:
            continue
        reached.add(pid)
    return reached


left = send(processes_of(set(map(os.fsencode, sys.argv[2:]))), signal.SIGTERM)
deadline = time.monotonic() + GRACE_SECONDS
while left and time.monotonic() < deadline:
    time.sleep(0.05)
    left = send(left, 0)
send(left, signal.SIGKILL)
