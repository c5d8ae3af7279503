import os

import pytest

from kernelloop.sandbox import Judge, Settings
from kernelloop.sandbox.runtime import gpus

# On a busy machine, threads that wait for each other make tiny models ten times slower.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ.setdefault("KERNELLOOP_SEED", "tests")


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not gpus.find():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session")
def judge():
    with Judge(Settings(device="cpu")) as shared:
        yield shared
