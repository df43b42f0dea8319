"""Layers as models write them, and a comparison of a compiled one with the same in float32."""

import copy

import pytest

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
WIDTH, HEAD = 128, 64


def rotate_half(x):
    return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), dim=-1)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o, self.gate, self.up, self.down = (
            nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(7)
        )
        self.norms = nn.ModuleList(nn.RMSNorm(WIDTH, 1e-6) for _ in range(2))
        self.register_buffer("angles", torch.randn(256, HEAD))

    def forward(self, h):
        x, angles = self.norms[0](h), self.angles[: h.shape[1]]
        q, k, v = (
            f(x).view(*h.shape[:2], -1, HEAD).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        q, k = (y * angles.cos() + rotate_half(y) * angles.sin() for y in (q, k))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        h = h + self.o(mixed.transpose(1, 2).flatten(2))
        x = self.norms[1](h)
        return h + self.down(F.silu(self.gate(x)) * self.up(x))


class Encoder(nn.Module):
    def __init__(self, activation=F.gelu):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 192), nn.Linear(192, WIDTH)
        self.norm, self.activation = nn.LayerNorm(WIDTH), activation

    def forward(self, h):
        return self.norm(h + self.down(self.activation(self.up(h))))


def tokens(*shape):
    return torch.randn(*shape, WIDTH).bfloat16()


def outcomes(model, run, x, trains):
    with torch.set_grad_enabled(trains):
        y = run(x := x.detach().requires_grad_(trains))
    if not trains:
        return [y]
    cotangent = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    return [y, *torch.autograd.grad(y, [x, *model.parameters()], cotangent.to(y))]


def assert_as_accurate_as_eager(model, compiled, x, trains=False):
    wide = copy.deepcopy(model).float()
    runs = (model, compiled, x), (model, model, x), (wide, wide, x.float())
    for actual, eager, exact in zip(*(outcomes(*run, trains) for run in runs), strict=True):
        assert (actual.shape, actual.dtype) == (eager.shape, eager.dtype)
        # Two ways of rounding differ by chance, too.
        assert (actual - exact).norm() <= 1.25 * (eager - exact).norm()
