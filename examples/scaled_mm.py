"""One INT8 kernel for each card, which takes scalar or vector scales, and a bias or none."""

import numpy as np

import evt

SPECS = ["i8[m,k]", "i8[n,k].T", "f32[m|1,1]", "f32[n|1]", "bf16[n] or 0"]

if __name__ == "__main__":
    for target in ("sm80", "sm90", "sm100"):
        epilogue = evt.recipes.scaled_mm.options(target=target, name=f"scaled_mm_{target}")
        kernel = epilogue.lower(*map(evt.spec, SPECS))
        print(f"wrote {kernel.save('build')}")

    # `reference` evaluates the same kernel in NumPy. On a GPU, call `kernel` itself.
    x, weight = np.ones((2, 64), np.int8), np.ones((16, 64), np.int8)
    half, per_row = np.float32([0.5]), np.float32([[1], [2]])
    print("one scale:", kernel.reference(x, weight.T, half, half, None)[:, 0])
    print("a scale for each row:", kernel.reference(x, weight.T, per_row, half, None)[:, 0])
