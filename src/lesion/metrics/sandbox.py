"""Run generated Python under bubblewrap: no network, none of the user's files or environment, and hard limits."""

import os
import platform
import re
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import psutil

from lesion.core.errors import LesionError, RunError

SECONDS, MEMORY, PROCESSES, SCRATCH = 10, 2**30, 16, 2**26
PACKAGES = ("numpy", "scipy", "sympy", "mpmath")
"""lesion depends on them, so a program finds the same ones wherever it is graded."""
ENVIRONMENT = {
    "PYTHONHASHSEED": "0",
    "PYTHONPATH": "/packages",
    "TMPDIR": "/scratch",
    # Else what threads reserve, by the machine's cores, would count against the limits.
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",
}
WRITABLE = ("/scratch", "/dev/shm")
Result = Literal["passed", "failed", "timed_out"]

# A program passes only by reaching the end: an exit status of 0 proves nothing.
HARNESS = f"""
import os, resource, sys
def main():
    (proof, user, processes), program = sys.stdin.readline().split(), sys.stdin.read()
    if os.getuid() == 0:  # the limit on processes does not bind root
        os.setgroups([]); os.setgid(int(user)); os.setuid(int(user))
    for kind, limit in (("AS", {MEMORY}), ("NPROC", int(processes)), ("FSIZE", {SCRATCH}), ("CORE", 0)):
        resource.setrlimit(getattr(resource, "RLIMIT_" + kind), (limit, limit))
    report, nowhere = os.dup(1), os.open(os.devnull, os.O_WRONLY)
    module = sys.modules["program"] = type(sys)("program")  # pickle and dataclasses look it up
    module.__file__ = "/scratch/program.py"
    with open(module.__file__, "w") as source:
        source.write(program)
    os.write(report, b"started")
    os.dup2(nowhere, 1); os.dup2(nowhere, 2)
    try:
        exec(compile(program, module.__file__, "exec"), vars(module))
    except BaseException as error:
        os.write(report, repr(error)[:200].encode(errors="replace"))
        os._exit(1)
    try:
        os.kill(-1, 0)
    except ProcessLookupError:  # it left nothing running
        os.write(report, proof.encode())
    os._exit(0)
main()
"""


@dataclass(frozen=True)
class Outcome:
    result: Result
    error: str = ""
    """What the program raised. It is the program's own text."""


def run(program: str, seconds: float = SECONDS) -> Result:
    return attempt(program, seconds).result


def attempt(program: str, seconds: float = SECONDS) -> Outcome:
    proof = secrets.token_hex(16)
    given = f"{proof} {_spare_user()} {_most_processes()}\n{program}".encode(errors="replace")
    said = _start(given, seconds, sized=True)
    if said is not None and not said.startswith("started") and "--size" in said:  # as Ubuntu 22.04's 0.6.1
        said = _start(given, seconds, sized=False)
    if said is None:
        return Outcome("timed_out")
    if not said.startswith("started"):  # never to be counted as a wrong answer
        raise RunError(f"the sandbox did not start ({said.strip()})")
    return Outcome("passed") if proof in said else Outcome("failed", said.removeprefix("started"))


def _start(given: bytes, seconds: float, sized: bool) -> str | None:
    """What the sandbox reported, or None if it ran out of time."""
    with tempfile.TemporaryFile() as source, tempfile.TemporaryFile() as report:
        source.write(given)
        source.seek(0)
        deadline = time.monotonic() + seconds
        with subprocess.Popen(_command(sized), stdin=source, stdout=report, stderr=report, env={}) as process:
            try:
                while process.poll() is None:
                    if time.monotonic() > deadline:
                        return None
                    if not sized and _written(process.pid) > SCRATCH:
                        return "started and filled its scratch folder"
                    time.sleep(0.005)
            finally:
                process.kill()
        report.seek(0)
        return report.read(1000).decode(errors="replace")


def _written(bubblewrap: int) -> int:
    """Bytes in the fullest writable folder, for a bubblewrap that cannot limit their size."""
    with suppress(psutil.Error, OSError, IndexError):  # it is still starting, or has ended
        root = f"/proc/{psutil.Process(bubblewrap).children()[0].pid}/root"
        if os.path.exists(f"{root}/scratch/program.py"):
            return max(shutil.disk_usage(root + folder).used for folder in WRITABLE)
    return 0


def _spare_user() -> int:
    """The kernel counts processes by user, so under root each sandbox becomes a user of its own."""
    with suppress(OSError):
        ranges = [[int(part) for part in line.split()] for line in Path("/proc/self/uid_map").read_text().splitlines()]
        first, _, count = max(ranges, key=lambda mapped: mapped[2])
        count = min(count, 2**31 - 1)
        return max(1, first + count // 2 + secrets.randbelow(max(1, count // 2)))
    return 65534


def _most_processes() -> int:
    """Before Linux 5.14 the count takes in all that an ordinary user runs outside the sandbox."""
    release = tuple(int(part) for part in re.findall(r"\d+", platform.release())[:2])
    if sys.platform != "linux" or os.geteuid() == 0 or release >= (5, 14):
        return PROCESSES
    running = [each.info for each in psutil.process_iter(["uids", "num_threads"])]
    outside = sum(each["num_threads"] or 1 for each in running if each["uids"] and each["uids"].real == os.getuid())
    return outside + PROCESSES * (os.cpu_count() or 1)  # other sandboxes may start meanwhile


def _packages() -> dict[str, str]:
    """Folders to show, by their place inside. Wheels keep their compiled libraries beside the package."""
    found = [Path(spec.origin).parent for name in PACKAGES if (spec := find_spec(name)) and spec.origin]
    return {f"/packages/{folder.name}{end}": f"{folder}{end}" for folder in found for end in ("", ".libs")}


def _command(sized: bool) -> list[str]:
    bubblewrap = shutil.which("bwrap")
    if not bubblewrap:
        raise RunError("bubblewrap is not installed")
    python = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
    libraries = str(Path(python).parent.parent / "lib")
    system = [*(f"{root}/{name}" for root in ("/usr", "") for name in ("lib", "lib64")), libraries, python]
    visible = {path: path for path in system} | _packages()
    # Root needs no user namespace, and keeps just enough power to become another user.
    root = ["--cap-drop", "ALL", "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
    command = [bubblewrap, *(root if os.geteuid() == 0 else ["--unshare-user"])]
    command += [
        "--unshare-net",
        "--unshare-pid",
        "--unshare-ipc",
        "--unshare-uts",
        "--die-with-parent",
        "--new-session",
    ]
    for parent in sorted({str(parent) for path in visible for parent in Path(path).parents} - {"/"}):
        command += ["--perms", "0755", "--dir", parent]
    for inside, outside in visible.items():
        command += ["--ro-bind-try", outside, inside]
    command += ["--dev", "/dev"]
    for folder in WRITABLE:
        command += ["--perms", "0777", *(["--size", str(SCRATCH)] if sized else []), "--tmpfs", folder]
    command += ["--remount-ro", "/dev", "--chdir", "/scratch", "--remount-ro", "/"]
    for name, value in (ENVIRONMENT | {"LD_LIBRARY_PATH": libraries}).items():
        command += ["--setenv", name, value]
    return [*command, python, "-s", "-S", "-B", "-X", "utf8", "-c", HARNESS]


def unavailable() -> str | None:
    """Why the `code` metric cannot run on this machine, and the fix. None if it can."""
    try:
        outcome = attempt("import json, math, re, threading; threading.Thread().start()")
        if outcome.result == "passed":
            return None
        cause = f"a harmless program failed inside it ({outcome.error or outcome.result})"
    except (RunError, OSError) as error:
        cause = str(error)
    return f"The `code` metric runs generated code, which needs a sandbox, and {cause}. {_fix(cause)}"


def _fix(cause: str) -> str:
    if re.search("uid map: Permission denied|RTM_NEWADDR", cause):
        bubblewrap = os.path.realpath(shutil.which("bwrap") or "/usr/bin/bwrap")
        profile = shlex.quote(f'abi <abi/4.0>, profile bwrap "{bubblewrap}" flags=(unconfined) {{ userns, }}')
        return (
            "Ubuntu 24.04 and later do this through AppArmor (kernel.apparmor_restrict_unprivileged_userns). "
            f"Allow bubblewrap with `echo {profile} | sudo tee /etc/apparmor.d/bwrap && "
            "sudo apparmor_parser -r /etc/apparmor.d/bwrap`, or use `solution_nll`."
        )
    if "namespace" in cause:
        return (
            "Allow user namespaces (`sysctl user.max_user_namespaces` must be above 0, and a container must be "
            "started with them), or use `solution_nll`."
        )
    return "Install bubblewrap on Linux (`apt install bubblewrap`, or from conda-forge), or use `solution_nll`."


def require() -> None:
    if reason := unavailable():
        raise LesionError(reason)
