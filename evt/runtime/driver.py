"""What evt asks of the CUDA driver."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from evt.ir.errors import LaunchError

WITHOUT_A_GPU = "`.reference(...)`, `.lower(...)` and a kernel's `.build()` need no GPU"


def why_no_gpu() -> str | None:
    from cuda.bindings import driver

    try:
        (status,) = driver.cuInit(0)
    except RuntimeError:  # How the bindings say that there is no libcuda.
        return "there is no CUDA driver on this machine"
    return f"the CUDA driver finds no usable GPU ({status.name})" if status else None


@cache
def _api() -> Any:
    from cuda.bindings import driver

    if problem := why_no_gpu():
        raise LaunchError(f"{problem}; {WITHOUT_A_GPU}")
    return driver


def call(function: str, *arguments: object) -> Any:
    """Call the driver, and return the function's one output if it has one."""
    try:
        status, *outputs = getattr(_api(), function)(*arguments)
    except RuntimeError as error:  # The bindings ask for the function of their own release.
        major, _ = cuda_release()
        raise LaunchError(
            f"the driver has no {function} that fits cuda-bindings ({error}); "
            f"install `cuda-bindings=={major}.*`, or update the driver"
        ) from None
    if status:
        raise LaunchError(f"{function} failed with {status.name}")
    return outputs[0] if outputs else None


def cuda_release() -> tuple[int, int]:
    """The newest that the driver supports, as in (12, 4)."""
    _, version = _api().cuDriverGetVersion()
    return version // 1000, version % 1000 // 10


def device_name(device: int) -> str:
    name: bytes = call("cuDeviceGetName", 256, call("cuDeviceGet", device))
    return name.partition(bytes(1))[0].decode().strip()


def constant(enum: str, name: str) -> Any:
    from cuda.bindings import driver

    return getattr(getattr(driver, enum), name)


def attribute(device: int, name: str) -> int:
    """`name` is CUDA's, without CU_DEVICE_ATTRIBUTE_."""
    wanted = constant("CUdevice_attribute", f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call("cuDeviceGetAttribute", wanted, call("cuDeviceGet", device)))


@cache
def compute_capability(device: int) -> int:
    """As in 90 for 9.0."""
    major, minor = (attribute(device, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
    return 10 * major + minor


def is_current(device: int) -> bool:
    """False also in a thread that has no context yet."""
    status, current = _api().cuCtxGetDevice()
    return not status and int(current) == device


@contextmanager
def on_device(device: int) -> Iterator[None]:
    call("cuCtxPushCurrent", _primary_context(device))
    try:
        yield
    finally:
        call("cuCtxPopCurrent")


@cache
def _primary_context(device: int) -> Any:
    """The context that the CUDA runtime, and so every framework, uses for this device."""
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", device))
