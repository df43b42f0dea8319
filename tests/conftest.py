import pytest

from evt.build.toolchain import find_nvcc


def pytest_addoption(parser):
    parser.addoption("--kernels", action="store_true", help="compile whole kernels too (minutes)")
    parser.addoption("--update-golden", action="store_true", help="rewrite the golden files")


def has_gpu():
    try:
        import torch
    except ImportError:
        return False
    return torch.cuda.is_available()


def pytest_collection_modifyitems(config, items):
    has_nvcc = find_nvcc() is not None
    missing = {
        "gpu": None if has_gpu() else "needs a CUDA device and PyTorch",
        "nvcc": None if has_nvcc else "needs nvcc",
        "kernels": None
        if has_nvcc and config.getoption("--kernels")
        else "compiles whole kernels: needs nvcc and --kernels",
    }
    for item in items:
        for marker, reason in missing.items():
            if reason and item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=reason))
