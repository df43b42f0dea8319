"""Two processes on the host. No epilogue may run on a partial sum."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest

import evt
from tests.inductor.models import Encoder, tokens, torch


def test_ddp_fsdp_and_tensor_parallelism(tmp_path):
    command = [
        sys.executable,
        "-m",
        "tests.inductor.test_distributed",
        (tmp_path / "store").as_uri(),
    ]
    options = {"cwd": Path(__file__).parents[2], "stderr": subprocess.PIPE, "text": True}
    options["env"] = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([*command, rank], **options) for rank in "01"]
    try:
        for rank in ranks:
            assert rank.wait(300) == 0, rank.stderr.read()[-3000:]
    finally:
        for rank in ranks:
            rank.kill()


def whole(x):
    return x.full_tensor() if hasattr(x, "full_tensor") else x


def main(store, rank):
    from torch.distributed import fsdp, init_process_group, tensor
    from torch.distributed.tensor import parallel

    from tests.inductor.conftest import install

    init_process_group("gloo", init_method=store, rank=int(rank), world_size=2)
    mesh, device = tensor.init_device_mesh("cpu", (2,)), install(pytest.MonkeyPatch())
    torch.manual_seed(0)
    model, x = Encoder().bfloat16(), tokens(2, 16)
    plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
    cotangent = tokens(2, 16)

    def step(module, run):
        y = run(x)
        y.backward(cotangent)
        return [y, *(whole(parameter.grad) for parameter in module.parameters())]

    wide = copy.deepcopy(model).float()
    exact = step(wide, lambda x: wide(x.float()).bfloat16())
    for spread in (
        torch.nn.parallel.DistributedDataParallel,
        lambda module: fsdp.fully_shard(module, mesh=mesh),
        lambda module: parallel.parallelize_module(module, mesh, plan),
    ):
        torch.compiler.reset()
        device.launches.clear()
        own = spread(copy.deepcopy(model))
        for actual, wanted in zip(step(own, torch.compile(own, backend="evt")), exact, strict=True):
            assert (actual - wanted).norm() < 2**-6 * wanted.norm()
        assert device.launches

    a, b = (tensor.distribute_tensor(tokens(128), mesh, [tensor.Shard(axis)]) for axis in (1, 0))
    with pytest.raises(evt.Error, match="DTensor"):
        evt.epilogue(lambda acc: acc.relu())(a, b)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
