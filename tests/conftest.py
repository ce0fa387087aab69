import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--update-golden", action="store_true", help="rewrite tests/golden/")


@pytest.fixture(autouse=True, scope="session")
def one_blas_thread():
    """Test workers already fill the cores."""
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1):
        yield
