from pathlib import Path

import pytest

pytest_plugins = ["sequence_fixtures"]


@pytest.fixture(scope="session")
def shared_data():
    """The public data sets, which are stored next to the checkout."""
    directory = Path(__file__).resolve().parents[2] / "shared/data"
    if not directory.is_dir():
        pytest.skip(f"no public data in {directory}")
    return directory


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def device(request):
    from cunls_ros.backend import get_cuda_error

    if request.param == "cuda" and (error := get_cuda_error()):
        pytest.skip(error)
    return request.param
