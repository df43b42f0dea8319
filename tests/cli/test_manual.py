import shlex

import pytest

from tests.cli.cmake_example import ROOT
from tests.released.surface import commands


@pytest.mark.parametrize("command", commands(ROOT))
def test_the_manuals_commands_run(run, command):
    assert run(*shlex.split(command)).stdout
