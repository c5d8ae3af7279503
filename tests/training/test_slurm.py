"""`scripts/slurm.sh` under the signal that Slurm would send, with a stand-in for `scontrol`."""

import os
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/slurm.sh"
WARNED = 'kill -USR1 $PPID; until [ -e "$KERNELLOOP_STOP_FILE" ]; do sleep 0.05; done'


@pytest.mark.parametrize(
    ("command", "grace", "status", "requeued"),
    [
        ("exit 3", 600, 3, False),
        (f"{WARNED}; exit 0", 600, 0, False),
        (f"{WARNED}; exit 2", 600, 0, True),
        (f"{WARNED}; sleep 600", 0, 0, True),
    ],
)
def test_a_job_is_requeued_only_when_it_ran_out_of_time(tmp_path, command, grace, status, requeued):
    (tmp_path / "scontrol").write_text('#!/bin/sh\necho "$@"\n')
    (tmp_path / "scontrol").chmod(0o755)
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "42", "GRACE": str(grace)}
    done = subprocess.run([SCRIPT, "sh", "-c", command], env=env, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (status, "requeue 42\n" if requeued else "")
