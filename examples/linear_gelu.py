"""A linear layer and its GELU as one kernel. Writing its C++ needs no GPU and no nvcc."""

import evt


@evt.epilogue
def linear_gelu(acc, bias):
    return evt.gelu(acc + bias, approximate="tanh")


if __name__ == "__main__":
    kernel = linear_gelu.options(target="sm90").lower(
        evt.spec("bf16[m,k]"), evt.spec("bf16[n,k].T"), evt.spec("bf16[n]")
    )
    print(f"wrote {kernel.save('build')}")
