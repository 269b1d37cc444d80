import os

import pytest

from perf import loopback


@pytest.fixture(scope="session", autouse=True)
def engine_settings(pytestconfig):
    if not loopback.is_entered():
        pytest.exit("Run these under perf/loopback.py, as `nox -s engines` does.", returncode=2)
    if kernels := pytestconfig.getoption("--kernels"):
        os.environ["ENGINE_TEST_KERNELS"] = str(kernels.resolve())
