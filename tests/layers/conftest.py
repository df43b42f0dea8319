import pytest

from tests.api import host_device


@pytest.fixture
def device(monkeypatch):
    return host_device.install(monkeypatch)
