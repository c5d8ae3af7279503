from pathlib import Path

import pytest

from kernelloop.sandbox import Judge, Settings


@pytest.fixture(scope="session")
def verdicts():
    return Path(__file__).parents[1] / "verdicts"


@pytest.fixture(scope="session")
def gpu_judge():
    with Judge(Settings(device="cuda")) as shared:
        yield shared


@pytest.fixture(scope="session", params=["judge", pytest.param("gpu_judge", marks=pytest.mark.gpu)])
def each_judge(request):
    """The CPU's judge, then the GPU's: most verdicts must be the same on both."""
    return request.getfixturevalue(request.param)
