import pytest
from support.dry_run import dry_device

import lazygrad as lg


@pytest.fixture
def dry():
    """Makes a new device that computes nothing the default, and gives its backend."""
    device = dry_device()
    lg.set_default_device(device)
    return device._backend
