import pytest

import smalt


@pytest.fixture
def on_device(device):
    """Runs the test's fits on `device`, however small they are."""
    with smalt.use_device(device):
        yield device
