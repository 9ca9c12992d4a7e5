import pytest

from batchrules.testing._worker import Worker


@pytest.fixture(scope="session")
def worker():
    with Worker() as worker:
        yield worker
