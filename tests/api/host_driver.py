"""The driver's calls that tuning makes, on the host's memory and with a clock that tests set."""

import ctypes
from contextlib import nullcontext
from itertools import count

import numpy as np
from cuda.bindings.driver import CUstreamCaptureStatus

from evt.runtime import driver
from evt.tuning import trial
from tests.api.host_device import HostLauncher


class Driver:
    def __init__(self):
        self.name = b"Stand-in"
        self.is_capturing = False  # On the caller's stream.
        self.microseconds = {}  # Of a launch, by configuration.
        self.faults = {}  # By configuration: the result whose first bytes it spoils.
        self.alive = {}  # What has been created and not destroyed.
        self.captured = None
        self._handles = count(1)
        self._now = 0.0

    def call(self, function, *arguments):
        match function, *arguments:
            case "cuDeviceGet" | "cuCtxSynchronize" | "cuStreamSynchronize", *_:
                return 0
            case "cuDeviceGetName", length, _:
                return self.name.ljust(length, b"\0")
            case "cuDeviceGetAttribute", _, _:
                return 1 << 20
            case "cuStreamIsCapturing", _:
                return CUstreamCaptureStatus(int(self.is_capturing))
            case "cuMemAlloc", size:
                memory = np.full(size + 256, 0xFF, np.uint8)
                return self._create(memory, -(-memory.ctypes.data // 256) * 256)
            case "cuMemsetD8Async", address, value, size, _:
                ctypes.memset(address, value, size)
            case "cuMemcpyDtoH" | "cuMemcpyDtoDAsync", to, source, size, *_:
                ctypes.memmove(to, source, size)
            case "cuStreamCreate" | "cuEventCreate", _:
                return self._create(None)
            case "cuStreamBeginCapture", _, _:
                self.captured = []
            case "cuStreamEndCapture", _:
                graph, self.captured = self.captured, None
                return self._create(graph)
            case "cuGraphInstantiate", graph, _:
                return self._create(self.alive[graph])
            case "cuGraphLaunch", graph, _:
                self._now += sum(self.microseconds.get(x, 10) for x in self.alive[graph])
            case "cuEventRecord", event, _:
                self.alive[event] = self._now
            case "cuEventElapsedTime", start, end:
                return (self.alive[end] - self.alive[start]) / 1000
            case _, handle if function.endswith(("Destroy", "Free")):
                del self.alive[handle]
            case _:
                raise NotImplementedError(function)
        return None

    def _create(self, value, handle=None):
        handle = handle or next(self._handles)
        self.alive[handle] = value
        return handle


def install(monkeypatch):
    fake, run = Driver(), HostLauncher.launch

    def launch(launcher, packed, *rest):
        config = launcher.plan.config
        if fake.captured is not None:
            fake.captured.append(config)
            return 0
        status = run(launcher, packed, *rest)
        if config in fake.faults:
            member = launcher.interface.results[fake.faults[config]].member.name
            ctypes.memset(getattr(launcher.struct.from_buffer_copy(packed), member), 0x70, 4)
        return status

    monkeypatch.setattr(HostLauncher, "launch", launch)
    monkeypatch.setattr(driver, "call", fake.call)
    monkeypatch.setattr(driver, "on_device", lambda _: nullcontext())
    monkeypatch.setattr("evt.tuning.autotune.describe_card", trial.describe_card.__wrapped__)
    return fake
