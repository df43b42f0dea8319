"""What an `Epilogue` and a `Kernel` have in common. Every call starts here."""

import sys
from collections.abc import Hashable
from typing import Any

from evt.call import run
from evt.call.function import Function
from evt.compiler.memo import Memo
from evt.frontend.arguments.operands import leading_tensor


class Front:
    def __init__(self, function: Function) -> None:
        self._function = function
        # For `evt.torch.fast_path`: each with its trace, by the shapes of a and b.
        self._shortcuts: Memo[Hashable, tuple[Any, ...]] = Memo(4096)

    def __call__(self, a: Any, b: Any, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        """Run on the GPU, with `a @ b` for the function's first parameter.

        `out` mirrors what the function returns. A result that it does not give is allocated.
        """
        torch = sys.modules.get("torch")
        if torch is None:
            return run.launch(self._function, self._function.bind(a, b, args, kwargs), out)
        if torch.compiler.is_dynamo_compiling():
            from evt.torch import tracers

            return tracers.call(self, None, a, b, *args, out=out, **kwargs)

        key: Hashable = None
        shortcuts: tuple[Any, ...] = ()
        if isinstance(
            first := a if isinstance(a, torch.Tensor) else leading_tensor(a), torch.Tensor
        ):
            try:
                # The sizes tell most calls apart, so that few shortcuts are tried in vain.
                key = first.shape, b.shape if isinstance(b, torch.Tensor) else None
                shortcuts = self._shortcuts.get(key, ())
            except TypeError:  # A symbol has no hash.
                key = None
            except RuntimeError:
                # A nested tensor has no shape. Any other error has ended `torch.jit.trace`, which
                # would crash if the call went on.
                if not (first.is_nested or getattr(b, "is_nested", False)):
                    raise
        for shortcut, _ in shortcuts:
            if (returned := shortcut(a, b, args, kwargs, out)) is not None:
                return returned
        from evt.torch import eager

        return eager.call(self._function, (a, b, args, kwargs, out), self._shortcuts, key)

    def reference(self, a: Any, b: Any, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        """What a call gives, as NumPy arrays computed on the CPU.

        `out` is only read, for the rows that a scatter or a grouped product leaves alone.
        """
        return run.reference(self._function, self._function.bind(a, b, args, kwargs), out)
