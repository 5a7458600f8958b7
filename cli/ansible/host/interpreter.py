"""The warm interpreter: it stays on a host for the length of a playbook, and forks for each task.

Most of a task's time goes into starting Python, and compiling and importing Ansible's library. This does those once.
The fork then runs the payload that Ansible sent, unchanged, as `python < payload` would.

It is sent over its session's standard input, and must parse on Python 3.6. Each request is a header with a token and two
lengths, a shell command, and the input. Without a command, the input is the program. A task writes straight to the
session's streams, and each is then closed off with the token and a status of three digits.

A session that is cancelled takes its whole process tree along. So if a task leaves a process behind, this exits with
the task's status and writes no token. The daemon is then out of reach of whatever happens to a later task.
"""

import atexit
import base64
import ctypes
import gc
import glob
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import io
import os
import re
import signal
import site
import sys
import types
import zipfile
from typing import Dict, List, Optional, Set, Tuple

GREETING = b"leasehand interpreter ready\n"
# In place of a status: nothing was run, because a fresh Python might behave otherwise.
STALE = 999
HEADER_BYTES = 55
LIBC = ctypes.PyDLL(None)
PR_SET_CHILD_SUBREAPER = 36
# How many kinds of module, and how many of their files, stay compiled.
MAX_PAYLOADS = 128
MAX_FILES = 2048
# A module's arguments are written on one line, so they cannot imitate this.
ZIP_DATA = re.compile(rb"""\n *(?:zip_data=|ZIPDATA = )["']+([A-Za-z0-9+/=]+)""")
# Where the files of Ansible's library seem to be while no task has written its archive.
NOMINAL_ARCHIVE = "/nonexistent/ansible_payload.zip"
# What every payload imports.
PRELOADED = ["datetime", "runpy", "shutil", "tempfile", "ansible.module_utils.basic"]
# What a new session, sudo, the loader or the C library reads as a process starts.
SYSTEM_FILES = [
    "/etc/default/locale",
    "/etc/environment",
    "/etc/group",
    "/etc/ld.so.cache",
    "/etc/ld.so.preload",
    "/etc/localtime",
    "/etc/login.defs",
    "/etc/nsswitch.conf",
    "/etc/passwd",
    "/etc/security/limits.conf",
    "/etc/security/pam_env.conf",
    "/etc/selinux/config",
    "/etc/sudoers",
    "/usr/lib/locale/locale-archive",
]
SYSTEM_FOLDERS = ["/etc/pam.d", "/etc/security/limits.d", "/etc/sudoers.d"]

Files = Dict[str, bytes]
Stamp = Optional[Tuple[int, ...]]


class PayloadImporter(importlib.abc.MetaPathFinder, importlib.abc.SourceLoader):  # type: ignore[misc]
    """Imports from the present task's archive, with code that was compiled before the fork."""

    def __init__(self) -> None:
        self.files: Files = {}
        self.payloads: Dict[bytes, Files] = {}
        self.code: Dict[Tuple[str, bytes], types.CodeType] = {}
        self.preloaded: Files = {}

    def prepare(self, program: bytearray) -> bool:
        """Takes up a program's archive, if it has one. False if that has another library than the one imported."""
        found = ZIP_DATA.search(program)
        self.files = self.unpack(bytes(found.group(1))) if found else {}
        if self.files and not self.preloaded:
            for name in PRELOADED:
                importlib.import_module(name)
            paths = [self.path_of(name) for name in list(sys.modules)]
            self.preloaded = {path: self.files[path] for path in paths if path}
        return not self.files or all(self.files.get(path) == source for path, source in self.preloaded.items())

    def unpack(self, encoded: bytes) -> Files:
        if encoded not in self.payloads:
            if len(self.payloads) >= MAX_PAYLOADS or len(self.code) >= MAX_FILES:
                self.payloads.clear()
                self.code.clear()
            with zipfile.ZipFile(io.BytesIO(base64.b64decode(encoded))) as archive:
                self.payloads[encoded] = {path: archive.read(path) for path in archive.namelist()}
            for path, source in self.payloads[encoded].items():
                try:
                    self.compiled(path, source)
                except (SyntaxError, ValueError):
                    # A task that imports the file meets the same error.
                    continue
        return self.payloads[encoded]

    def compiled(self, path: str, source: bytes) -> types.CodeType:
        if (path, source) not in self.code:
            self.code[path, source] = compile(source, f"{NOMINAL_ARCHIVE}/{path}", "exec", dont_inherit=True)
        return self.code[path, source]

    def path_of(self, module: str) -> str:
        """Empty for a module that the archive lacks."""
        stem = module.replace(".", "/")
        return next((path for path in (f"{stem}/__init__.py", f"{stem}.py") if path in self.files), "")

    def find_spec(
        self, fullname: str, path: object = None, target: object = None
    ) -> Optional[importlib.machinery.ModuleSpec]:
        return importlib.util.spec_from_loader(fullname, self) if self.path_of(fullname) else None

    def get_filename(self, fullname: str) -> str:
        archive = next((entry for entry in sys.path if entry.endswith("_payload.zip")), NOMINAL_ARCHIVE)
        return f"{archive}/{self.path_of(fullname)}"

    def get_data(self, path: str) -> bytes:
        inner = path.partition("_payload.zip/")[2]
        if inner not in self.files:
            raise FileNotFoundError(path)
        return self.files[inner]

    def get_code(self, fullname: str) -> types.CodeType:
        path = self.path_of(fullname)
        return self.compiled(path, self.files[path])


class Snapshot:
    """The files from which this process got its state, so that it can tell when a task has changed one."""

    def __init__(self) -> None:
        self.stamps: Dict[str, Stamp] = {}
        self.module_count = 0
        self.directory = os.getcwd()
        self.directory_inode = inode(self.directory)
        settings = [os.path.join(folder, "pyvenv.cfg") for folder in (sys.prefix, os.path.dirname(sys.executable))]
        packages = [*site.getsitepackages(), site.getusersitepackages()]
        self.add([sys.executable, *settings, *sys.path, *packages, *SYSTEM_FILES, *SYSTEM_FOLDERS])
        for folder, pattern in [(folder, "*.pth") for folder in packages] + [(name, "*") for name in SYSTEM_FOLDERS]:
            self.add(glob.glob(os.path.join(glob.escape(folder), pattern)))
        self.add_modules()

    def add(self, paths: List[str]) -> None:
        self.stamps.update((path, stamp(path)) for path in paths if path not in self.stamps)

    def add_modules(self) -> None:
        if len(sys.modules) != self.module_count:
            self.module_count = len(sys.modules)
            paths = [getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())]
            self.add([path for path in paths if isinstance(path, str) and not path.startswith(NOMINAL_ARCHIVE)])
            # The collector would otherwise write to every object in each fork, which copies the pages.
            getattr(gc, "freeze", gc.collect)()

    def is_current(self) -> bool:
        is_at_home = inode(self.directory) == self.directory_inode
        return is_at_home and all(stamp(path) == old for path, old in self.stamps.items())


def stamp(path: str) -> Stamp:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def inode(path: str) -> Stamp:
    found = stamp(path)
    return found and found[:2]


def receive(size: int) -> bytearray:
    """Reads with no buffer between, so that no copy of a task's arguments stays for the next one to inherit."""
    data, filled = bytearray(size), 0
    while filled < size:
        count = os.readv(0, [memoryview(data)[filled:]])
        if count == 0:
            os._exit(0)
        filled += count
    return data


def is_ready(program: bytearray, importer: PayloadImporter, snapshot: Snapshot) -> bool:
    try:
        ready = snapshot.is_current() and importer.prepare(program)
    except Exception:  # noqa: BLE001
        # Importing runs any code. The task is then given to a fresh Python, which reports what is wrong.
        return False
    snapshot.add_modules()
    return ready


def wait_for(task: int) -> Tuple[int, bool]:
    """The task's status as a shell gives it, and whether some process of the task's is left."""
    pid, status = os.wait()
    while pid != task:
        pid, status = os.wait()
    code = 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return code, False
    return code, True


def answer(token: bytes, status: int) -> None:
    for stream in (1, 2):
        os.write(stream, b"%s%03d" % (token, status))


def serve() -> bytes:
    """Returns only in the fork that is to run a program, with that program."""
    # A wrapper, such as pyenv's, may choose another Python for the next task.
    if not os.path.samefile(sys.argv[1], sys.executable):
        sys.exit(f"{sys.argv[1]} is not the interpreter itself")
    if LIBC.prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) != 0:
        sys.exit("this process cannot adopt what its tasks leave behind")
    importer, snapshot = PayloadImporter(), Snapshot()
    sys.meta_path.insert(0, importer)
    os.write(1, GREETING)
    while True:
        token, command_size, input_size = bytes(receive(HEADER_BYTES)).split()
        command, data = bytes(receive(int(command_size))), receive(int(input_size))
        if not is_ready(bytearray() if command else data, importer, snapshot):
            answer(token, STALE)
            os._exit(0)
        reader, writer = os.pipe()
        task = os.fork()
        if task == 0:
            os.setpgid(0, 0)
            os.dup2(reader, 0)
            os.close(reader)
            os.close(writer)
            if command:
                signal.signal(signal.SIGPIPE, signal.SIG_DFL)
                os.execv("/bin/sh", [b"/bin/sh", b"-c", command])
            return bytes(data)
        os.close(reader)
        try:
            with open(writer, "wb") as pipe:
                pipe.write(data if command else b"")
        except BrokenPipeError:
            # The command's own status says why it did not read.
            pass
        data[:] = bytes(len(data))
        status, has_survivors = wait_for(task)
        if has_survivors:
            os._exit(status)
        answer(token, status)


def run(program: bytes) -> None:
    """Gives a program a main module of its own, as Python does for one on its standard input."""
    main = types.ModuleType("__main__")
    main.__file__ = "<stdin>"
    sys.modules["leasehand_interpreter"], sys.modules["__main__"] = sys.modules["__main__"], main
    sys.argv[:] = [""]
    sys.path.insert(0, "")
    inherited = set(sys.modules) - {"__main__"}
    try:
        exec(compile(program, "<stdin>", "exec", dont_inherit=True), vars(main))
    except SystemExit as end:
        if isinstance(end.code, int):
            exits.append((end.code, inherited))
        raise


def leave_early() -> None:
    """Finalises what a task has made, and skips what it has inherited, which would take a quarter of a short task's time.

    It is the last exit handler, so the task's own handlers have run, and its threads have ended.
    """
    for code, inherited in exits:
        for name in set(sys.modules) - inherited:
            module = sys.modules.pop(name)
            parent, _, child = name.rpartition(".")
            if parent in inherited and getattr(sys.modules.get(parent), child, None) is module:
                delattr(sys.modules[parent], child)
            del module
        gc.collect()
        sys.stdout.flush()
        sys.stderr.flush()
        LIBC.exit(code)


# The status with which a task has asked to exit, and the modules that it was forked with.
exits: List[Tuple[int, Set[str]]] = []
atexit.register(leave_early)
run(serve())
