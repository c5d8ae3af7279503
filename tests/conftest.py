import atexit
import os
import shutil
import tempfile

import pytest

from kernelloop.sandbox import Judge, Settings
from kernelloop.sandbox.runtime import gpus

# On a busy machine, threads that wait for each other make tiny models ten times slower.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ.setdefault("KERNELLOOP_SEED", "tests")
if "PYTEST_XDIST_WORKER" not in os.environ:  # The user's cache is left alone, and the processes of one run share one.
    os.environ["KERNELLOOP_CACHE"] = tempfile.mkdtemp(prefix="tests-cache-")
    atexit.register(shutil.rmtree, os.environ["KERNELLOOP_CACHE"], ignore_errors=True)


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not gpus.find():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session")
def judge():
    with Judge(Settings(device="cpu")) as shared:
        yield shared
