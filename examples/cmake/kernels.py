import evt


@evt.epilogue
def linear_gelu(acc, bias):
    return evt.gelu(acc + bias, approximate="tanh")


@evt.epilogue
def residual_rms(acc, residual, eps):
    hidden = acc + residual
    return {"hidden": hidden, "inverse_rms": evt.rsqrt((hidden * hidden).mean(-1) + eps)}


@evt.epilogue
def gated_residual(acc, residual, gate, bias):
    pre = acc + bias
    hidden = residual + pre * gate
    return {"hidden": hidden, "pre": pre, "peak": hidden.amax(-1)}


@evt.epilogue(fast_math=False)
def scaled_silu(acc, scale, bias):
    pre = acc * scale + bias
    return {"activated": evt.silu(pre), "pre": pre}
