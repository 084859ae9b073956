import os
import shutil
import signal
import subprocess
import sys

import pytest
from support import TESTS

import mssa_sac

mssa_sac.choose_renderer()  # before any test imports dm_control

# Under `nohup` or `&`, the runs that tests start would ignore these signals too. A handler is not inherited.
for number in (signal.SIGHUP, signal.SIGINT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@pytest.fixture
def start(tmp_path):
    """Start a copy of a script, alone in a folder with an awkward name, as on a machine with no display."""
    (folder := tmp_path / "mes expériences").mkdir()
    host = {k: v for k, v in os.environ.items() if k not in ("MUJOCO_GL", "PYOPENGL_PLATFORM", "DISPLAY")}
    processes = []

    def start(script, *flags, env=None, **options):
        command = [sys.executable, shutil.copy(script.__file__, folder), *map(str, flags)]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"} | options
        env = host | {"PYTHONPATH": str(TESTS)} | (env or {})
        processes.append(subprocess.Popen(command, cwd=folder, env=env, **options))
        return processes[-1]

    start.folder = folder
    yield start
    for process in processes:
        process.kill()
