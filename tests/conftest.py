import pytest

import spmdsim
from spmdsim.xla.child import Pool, borrow

spmdsim.force_host_devices(16)

pytest_plugins = ["pytester"]


@pytest.fixture(scope="session")
def pool():
    pool = Pool()
    yield pool
    pool.close()


@pytest.fixture(autouse=True)
def one_child_for_all_tests(pool):
    with pool.in_use():
        yield


@pytest.fixture(scope="session")
def gpu_compiler(pool):
    with pool.in_use(), borrow() as child:
        child.start()
    if not child.plugin.found:
        pytest.skip("XLA's GPU compiler is not installed: run `spmdsim install-gpu-compiler`")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("needs_gpu_compiler"):
            item.fixturenames.insert(0, "gpu_compiler")
