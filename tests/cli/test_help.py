"""The help texts are complete."""

import re

import pytest
import typer

from xpos_hf import cli
from xpos_hf.training.recipe.schema import shipped_recipes

COMMANDS = typer.main.get_command(cli.app).commands


@pytest.mark.parametrize("name", ["train", "prepare"])
def test_the_help_describes_every_shipped_recipe(command, name):
    code, output, _ = command(name, "--help")
    listed = re.findall(r"^ +([a-z][\w-]*) {2,}\S+ \S+", re.sub(r"\x1b\[[\d;]*m", "", output), re.MULTILINE)
    assert code == 0
    assert sorted(listed) == sorted(shipped_recipes())


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_has_a_help_text(name):
    assert [option.name for option in COMMANDS[name].params if not option.help] == []


@pytest.mark.parametrize("name", ["generate", "chat", "serve", "eval", "check"])
def test_the_help_explains_the_name_demo(name):
    assert "'demo'" in COMMANDS[name].params[0].help
