"""`spanloom run`: starts the host and the engine, and stands in for the engine until it ends.

The engine stays in this process group, so it has the terminal and its signals. The host has a
session of its own. The launcher outlives both, so that the outputs are complete when it returns,
also as a container's first process.
"""

import ctypes
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from ._in_engine import VARIABLE

# The host takes 1 s for the last spans and 5 s for its outputs.
HOST_EXIT_SECONDS = 8.0
PR_SET_PDEATHSIG = 1
# Those of job control stop and continue the launcher with the rest of its group.
NOT_FORWARDED = {"KILL", "STOP", "TSTP", "TTIN", "TTOU", "CONT", "CHLD"}
FORWARDED = signal.valid_signals() - {getattr(signal, f"SIG{name}") for name in NOT_FORWARDED}

# For each signal's number on its stdin, it says whether it has had that signal too.
WITNESS = """
import os, signal
while number := os.read(0, 1):
    os.write(0, b"y" if signal.sigtimedwait(number, 0.02) else b"n")
"""


def run(command: list[str], host_flags: list[str]) -> NoReturn:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # A shell or `nohup` may have it ignored, and then so does the engine.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _stop_starting)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    folder = tempfile.mkdtemp(prefix="spanloom-")
    try:
        status = _run_with_host(command, folder, host_flags)
    except _Stopped as stopped:
        status = -stopped.args[0]
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        # A container's first process survives this.
        os.kill(os.getpid(), -status)
        status = 128 - status
    sys.exit(status)


class _Stopped(Exception):
    """A signal came before the engine had started."""


def _stop_starting(number: int, _frame: object) -> NoReturn:
    """A container's first process gets no signal for which it has no handler."""
    raise _Stopped(number)


def _run_with_host(command: list[str], folder: str, host_flags: list[str]) -> int:
    """Returns the engine's exit status, or its signal's number negated."""
    # With `-m`, a folder named spanloom in the current one would be taken for the package.
    start = "import sys; sys.path[0] = sys.argv.pop(1); from spanloom._command import main; main()"
    host_command = [sys.executable, "-c", start, str(Path(__file__).parents[1]), "engine-host"]
    host, lifeline = _start([*host_command, f"--folder={folder}", *host_flags], own_session=True)
    if not lifeline.recv(1):
        return host.wait()

    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*FORWARDED, signal.SIGCHLD})
    witness, questions = _start([os.path.realpath(sys.executable), "-IS", "-c", WITNESS])
    launcher, engine = os.getpid(), os.fork()
    if engine == 0:
        _become_engine(command, folder, launcher, mask)
    status = _forward_signals(engine, host, questions)
    witness.kill()
    lifeline.close()
    _wait_for_host(host)
    return status


def _start(
    command: list[str], own_session: bool = False
) -> tuple["subprocess.Popen[bytes]", socket.socket]:
    """Returns the process, and the other end of its stdin."""
    ours, theirs = socket.socketpair()
    with theirs:
        return subprocess.Popen(command, stdin=theirs.fileno(), start_new_session=own_session), ours


def _become_engine(
    command: list[str], folder: str, launcher: int, mask: set[int | signal.Signals]
) -> NoReturn:
    try:
        # SIGKILL cannot be forwarded.
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() == launcher:
            paths = [str(Path(__file__).with_name("_site")), os.environ.get("PYTHONPATH")]
            env = os.environ | {
                VARIABLE: folder,
                "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            }
            # With it, SGLang sets ids through the SDK's own generator.
            env.pop("SGLANG_TRACE_ASYNC", None)
            handled = [each for each in FORWARDED if signal.getsignal(each) is _stop_starting]
            # Python itself ignores these two.
            for number in (*handled, signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.execvpe(command[0], command, env)
    except OSError as error:
        print(f"error: cannot run {command[0]}: {error.strerror}", file=sys.stderr, flush=True)
    finally:
        os._exit(1)


def _forward_signals(engine: int, host: "subprocess.Popen[bytes]", witness: socket.socket) -> int:
    """Until the engine ends. Returns its status."""
    witness.settimeout(1.0)
    while True:
        number = signal.sigwait({*FORWARDED, signal.SIGCHLD})
        if number != signal.SIGCHLD:
            if not _went_to_the_group(number, witness) or os.getpgid(engine) != os.getpgrp():
                os.kill(engine, number)
            continue
        # A container's first process also inherits every orphan.
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            status = os.waitstatus_to_exitcode(ended[1])
            if ended[0] == engine:
                return status
            if ended[0] == host.pid:
                host.returncode = status
                with suppress(OSError):
                    print("spanloom: the host has died, so nothing is traced", file=sys.stderr)


def _went_to_the_group(number: int, witness: socket.socket) -> bool:
    """The engine then has the signal already, and many take a second one as an order to hurry."""
    try:
        witness.sendall(bytes([number]), socket.MSG_NOSIGNAL)
        return witness.recv(1) == b"y"
    except OSError:
        witness.close()
        return False


def _wait_for_host(host: "subprocess.Popen[bytes]") -> None:
    """A host that is stuck is killed. Another Ctrl-C ends the wait, and lets it finish alone."""
    deadline = time.monotonic() + HOST_EXIT_SECONDS
    # One that came with the engine's end is no new order.
    signal.sigtimedwait([signal.SIGINT], 0)
    while host.poll() is None:
        left = deadline - time.monotonic()
        got = signal.sigtimedwait([signal.SIGCHLD, signal.SIGINT], max(left, 0))
        if got is None:
            host.kill()
        if got is None or got.si_signo == signal.SIGINT:
            return
