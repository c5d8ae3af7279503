import pytest

from kernelloop.sandbox import Judge, Settings, gpus


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not gpus.find():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session")
def judge():
    with Judge(Settings(device="cpu")) as shared:
        yield shared
