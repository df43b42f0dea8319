import sys

import pytest
from typer.testing import CliRunner

from evt.cli.main import app

KERNELS = """\
import evt


@evt.epilogue
def biased(acc, bias):
    pre = acc + bias
    return evt.gelu(pre)


def activated(acc, act=None, scale=1.0, repeat: evt.Constexpr[int] = 1):
    for _ in range(repeat):
        acc = acc * scale
    return acc if act is None else {"relu": evt.relu}.get(act, act)(acc)


def two(acc):
    return acc, acc * 2


def named(acc, scales=(1.0, 1.0)):
    return {"d": acc * scales[0] * scales[1], "total": acc.sum(-1)}


def mixes_columns(acc):
    return acc / acc.sum(-1, keepdim=True)


if __name__ == "__main__":
    raise SystemExit("this is not a script")
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs `evt` in a folder that holds kernels.py. An exception that escapes fails the test."""
    (tmp_path / "kernels.py").write_text(KERNELS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EVT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("COLUMNS", "300")
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "dont_write_bytecode", sys.dont_write_bytecode)

    def run(*words, status=0):
        result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run
