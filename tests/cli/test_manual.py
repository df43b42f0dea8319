import re
import shlex

import pytest

from tests.cli.cmake_example import ROOT

COMMANDS = [
    command
    for page in ("command-line.md", "cpp.md")
    for block in re.findall(r"```sh(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL)
    for command in re.findall(r"^evt (.*)", block, re.MULTILINE)
]


@pytest.mark.parametrize("command", COMMANDS)
def test_the_manuals_commands_run(run, command):
    assert run(*shlex.split(command)).stdout
