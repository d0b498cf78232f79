"""Generated code runs only within limits."""

import os
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest
from test_grading import RIGHT, TASK, WRONG, needs_sandbox

import lesion
from lesion.metrics import graders, sandbox


@needs_sandbox
def test_tests_may_use_numpy():
    tests = "import numpy as np\nassert np.allclose(double(np.eye(2)) @ [1, 1], 2) and (double(np.ones(2)) == 2).all()"
    assert [graders.code(replace(TASK, tests=tests), reply).score for reply in (RIGHT, WRONG)] == [1, 0]


@needs_sandbox
def test_one_sandbox_does_not_use_up_the_processes_of_another():
    sleepers = "import os, time\nfor _ in range(13):\n    if not os.fork(): time.sleep(1); os._exit(0)\ntime.sleep(1)"
    threads = "import threading, time\ntime.sleep(0.4)\n"
    threads += "for _ in range(10): threading.Thread(target=time.sleep, args=[0.3]).start()"
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(sandbox.run, [sleepers, threads]))[1] == "passed"


def stand_in_for_bubblewrap(folder, monkeypatch, script):
    (folder / "bwrap").write_text(f'#!/bin/sh\n{script}\nexec {shutil.which("bwrap")} "$@"\n')
    (folder / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(folder))


@needs_sandbox
@pytest.mark.parametrize("sized", [True, False])
def test_the_scratch_folder_is_limited_also_where_bubblewrap_cannot_do_it(tmp_path, monkeypatch, sized):
    if not sized:
        refusal = 'for each; do [ "$each" = --size ] && echo "bwrap: Unknown option --size" >&2 && exit 1; done'
        stand_in_for_bubblewrap(tmp_path, monkeypatch, refusal)
    assert sandbox.unavailable() is None
    files = "import time\nfor name in range({}): open(str(name), 'wb').write(bytes(2**24))\ntime.sleep(0.3)"
    assert [sandbox.run(files.format(count)) for count in (2, 6)] == ["passed", "failed"]


def test_apparmors_refusal_gets_its_own_fix(tmp_path, monkeypatch):
    refusal = "echo 'bwrap: loopback: Failed RTM_NEWADDR: Operation not permitted' >&2; exit 1"
    stand_in_for_bubblewrap(tmp_path, monkeypatch, refusal)
    assert f'profile bwrap "{tmp_path}/bwrap" flags=(unconfined) {{ userns, }}' in sandbox.unavailable()


@needs_sandbox
@pytest.mark.parametrize(
    ("program", "result"),
    [
        ("open('note', 'w').write('scratch is writable')", "passed"),
        ("while True: pass", "timed_out"),
        ("import sys; sys.exit(0)", "failed"),
        ("import os; os._exit(0)", "failed"),
        ("import os, time\nif not os.fork(): os.setsid(); time.sleep(60)", "failed"),
        ("bytearray(2**31)", "failed"),
        ("open('big', 'wb').write(bytes(2**27))", "failed"),
        (
            "import os, time\nfor _ in range(40):\n    if not os.fork(): time.sleep(0.3); os._exit(0)\n"
            "for _ in range(40): os.wait()",
            "failed",
        ),
    ],
)
def test_limits_hold_and_no_process_is_left(program, result):
    assert sandbox.run(program, seconds=2) == result
    harnesses = [p for p in psutil.process_iter(["cmdline"]) if sandbox.HARNESS in (p.info["cmdline"] or [])]
    assert not psutil.wait_procs(harnesses, timeout=15)[1]


@needs_sandbox
def test_files_environment_and_network_are_out_of_reach(tmp_path, monkeypatch):
    (tmp_path / "secret").write_text("private")
    monkeypatch.setenv("LESION_TEST_SECRET", "private")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for program in (
            f"open({str(tmp_path / 'secret')!r}).read()",
            f"open({str(tmp_path / 'written')!r}, 'w')",
            "open('/written', 'w')",
            "import os; os.environ['LESION_TEST_SECRET']",
            f"import socket; socket.create_connection({listener.getsockname()}, 1)",
        ):
            assert sandbox.run(program) == "failed", program
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert os.listdir(tmp_path) == ["secret"]


def test_without_a_sandbox_code_is_refused(monkeypatch):
    monkeypatch.setenv("PATH", "")
    study = lesion.Study(
        model="m",
        domains={"d": ["a", "b"]},
        atlas={"data": "{axis}.txt"},
        passes={"p": {"data": "{axis}.txt", "metric": "code"}},
    )
    with pytest.raises(lesion.LesionError, match="apt install bubblewrap"):
        lesion.run(study, "unused")
