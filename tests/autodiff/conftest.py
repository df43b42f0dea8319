import pytest

from tests.api import host_device


@pytest.fixture(autouse=True)
def device(monkeypatch):
    return host_device.install(monkeypatch)
