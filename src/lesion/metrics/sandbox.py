"""Run generated Python under bubblewrap: no network, none of the user's files or environment, and hard limits."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Literal

from lesion.core.errors import LesionError, RunError

SECONDS, MEMORY, PROCESSES, SCRATCH = 10, 2**30, 16, 2**26
NOBODY = 65534

# A program passes only by reaching the end: an exit status of 0 proves nothing.
HARNESS = f"""
import os, resource, sys
def main():
    proof, program = sys.stdin.readline(), sys.stdin.read()
    if os.getuid() == 0:  # the limit on processes does not bind root
        os.setgroups([]); os.setgid({NOBODY}); os.setuid({NOBODY})
    for kind, limit in (("AS", {MEMORY}), ("NPROC", {PROCESSES}), ("FSIZE", {SCRATCH}), ("CORE", 0)):
        resource.setrlimit(getattr(resource, "RLIMIT_" + kind), (limit, limit))
    report, nowhere = os.dup(1), os.open(os.devnull, os.O_WRONLY)
    os.write(report, b"started")
    os.dup2(nowhere, 1); os.dup2(nowhere, 2)
    exec(compile(program, "program.py", "exec"), {{"__name__": "program"}})
    try:
        os.kill(-1, 0)
    except ProcessLookupError:  # it left nothing running
        os.write(report, proof.encode())
    os._exit(0)
main()
"""


def _command() -> list[str]:
    bubblewrap = shutil.which("bwrap")
    if not bubblewrap:
        raise RunError("bubblewrap is not installed")
    python = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
    libraries = Path(python).parent.parent / "lib"
    visible = [*(f"{root}/{name}" for root in ("/usr", "") for name in ("lib", "lib64")), str(libraries), python]
    # Root needs no user namespace, and keeps just enough power to become nobody.
    root = ["--cap-drop", "ALL", "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
    parents = sorted({str(parent) for path in visible for parent in Path(path).parents} - {"/"})
    return [
        bubblewrap,
        *(root if os.geteuid() == 0 else ["--unshare-user"]),
        *("--unshare-net", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--die-with-parent", "--new-session"),
        *(part for parent in parents for part in ("--perms", "0755", "--dir", parent)),
        *(part for path in visible for part in ("--ro-bind-try", path, path)),
        *("--dev", "/dev", "--remount-ro", "/dev"),
        *("--perms", "0777", "--size", str(SCRATCH), "--tmpfs", "/scratch", "--chdir", "/scratch", "--remount-ro", "/"),
        *("--setenv", "LD_LIBRARY_PATH", str(libraries), "--setenv", "PYTHONHASHSEED", "0"),
        *(python, "-s", "-S", "-B", "-X", "utf8", "-c", HARNESS),
    ]


def run(program: str, seconds: float = SECONDS) -> Literal["passed", "failed", "timed_out"]:
    proof = secrets.token_hex(16)
    with tempfile.TemporaryFile() as report:
        try:
            given = f"{proof}\n{program}".encode(errors="replace")
            subprocess.run(_command(), input=given, stdout=report, stderr=report, env={}, timeout=seconds, check=False)
        except subprocess.TimeoutExpired:
            return "timed_out"
        report.seek(0)
        said = report.read(500).decode(errors="replace")
    if not said.startswith("started"):  # never to be counted as a wrong answer
        raise RunError(f"the sandbox did not start ({said.strip()})")
    return "passed" if proof in said else "failed"


def require() -> None:
    try:
        if run("import json, math, re") != "passed":
            raise RunError("a harmless program failed inside it")
    except RunError as error:
        raise LesionError(
            f"The `code` metric runs generated code, which needs a sandbox, and {error}. "
            "Install bubblewrap 0.8 or later "
            "on Linux (`apt install bubblewrap`, or from conda-forge) with user namespaces allowed, "
            "or use `solution_nll`."
        ) from error
