"""The real coding agents, started by `spillway launch` in a terminal, on a scripted model."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import pytest
import scripted

from .stage import Stage, refusing_proxy

PACKAGES = Path(__file__).with_name("packages.txt").read_text().split()


def lack(reason: str) -> None:
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require(program: str, version: str, remedy: str) -> None:
    shown = ""
    if shutil.which(program):
        # Even this makes files in the home folder.
        with tempfile.TemporaryDirectory() as home:
            command = [program, "--version" if version else "-V"]
            environment = {"PATH": os.environ["PATH"], "HOME": home}
            shown = subprocess.run(command, env=environment, capture_output=True, text=True).stdout
    if not shown or version not in ["", *shown.split()]:
        lack(f"needs {program} {version} on the PATH: {remedy}")


@pytest.fixture
def stage(spillway: Path, tmp_path: Path) -> Iterator[Callable[..., Stage]]:
    """`stage(agent, rules)` gives an empty home and project, and a model that follows the rules."""
    with ExitStack() as cleanup:

        def make(agent: str, rules: list[scripted.Rule]) -> Stage:
            package = next(package for package in PACKAGES if agent in package)
            require(agent, package.rpartition("@")[2], f"npm install --global {package}")
            require("tmux", "", "install it from the system's packages")
            model = scripted.write(tmp_path / "scripted", rules)
            made = Stage(spillway, agent, model, tmp_path, cleanup.enter_context(refusing_proxy()))
            cleanup.callback(made.close)
            return made

        yield make
