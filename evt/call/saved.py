"""An executable as text, by which a framework's own graphs name it in any process."""

import uuid
from dataclasses import dataclass

from evt.backend.config import Config
from evt.backend.targets import get_target
from evt.call.executable import Executable
from evt.compiler.lowering import Specs, Traced
from evt.compiler.options import Options
from evt.ir import Graph
from evt.ir.errors import ArgumentError
from evt.ir.text import from_text, to_text


@dataclass(frozen=True)
class SavedKernel:
    """Its fields are part of the format of `evt.ir.text`."""

    name: str
    graph: Graph
    result_paths: tuple[str, ...]
    python_source: str
    target: str | None
    config: Config
    config_is_hint: bool
    fast_math: bool
    tf32: bool
    tune: bool
    is_pinned: bool
    # Users' passes and `dump` are Python, and stay behind. The token keeps their kernels apart.
    passes: tuple[str, ...] = ()
    token: str = ""


# A graph that is in use may ask at any time, so nothing is forgotten.
_executables: dict[str, Executable] = {}
_texts: dict[Executable, str] = {}


def save(executable: Executable) -> str:
    if executable not in _texts:
        traced, pinned, options = executable.traced, executable.pinned, executable.traced.options
        target = pinned.plan.target if pinned else options.target
        saved = SavedKernel(
            traced.name,
            pinned.lowered.specs.applied(traced.graph) if pinned else traced.graph,
            traced.result_paths,
            traced.python_source,
            target.name if target else None,
            pinned.plan.config if pinned else options.config,
            traced.config_is_hint,
            options.fast_math,
            options.tf32,
            options.tune,
            is_pinned=pinned is not None,
            passes=tuple(step.name for step in options.passes),
            token=uuid.uuid4().hex if options.passes or options.dump else "",
        )
        _texts[executable] = to_text(saved)
        _executables[_texts[executable]] = executable
    return _texts[executable]


def load(text: str) -> Executable:
    return _executables.get(text) or _executables.setdefault(text, _read(text))


def _read(text: str) -> Executable:
    saved = from_text(text, SavedKernel)
    if saved.passes:
        raise ArgumentError(
            f"`{saved.name}` was compiled with the pass '{saved.passes[0]}' of another process, "
            "which a saved program cannot hold; export the model again in this process"
        )
    if len(saved.result_paths) != len(saved.graph.results):
        raise ArgumentError(f"the text of `{saved.name}` is damaged (its results have no paths)")
    options = Options(
        target=get_target(saved.target) if saved.target else None,
        config=saved.config,
        fast_math=saved.fast_math,
        tf32=saved.tf32,
        tune=saved.tune,
    )
    traced = Traced(
        saved.graph,
        saved.name,
        options,
        saved.result_paths,
        saved.python_source,
        saved.config_is_hint,
    )
    if not saved.is_pinned:
        return Executable(traced)
    return Executable(traced, traced.lower(Specs.of(saved.graph), traced.target(None)).best(None))
