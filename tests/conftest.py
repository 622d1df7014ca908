"""Fixtures for the tests that drive the built command from outside."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import pytest
from serving import apart, serving

ROOT = Path(__file__).resolve().parent.parent


@pytest.fixture(scope="session", autouse=True)
def away_from_the_user(tmp_path_factory: pytest.TempPathFactory) -> None:
    os.environ.update(apart(tmp_path_factory.mktemp("user")))


@pytest.fixture(scope="session")
def spillway() -> Path:
    path = Path(os.environ.get("SPILLWAY", ROOT / "target/debug/spillway"))
    if not path.is_file():
        pytest.fail(f"{path} is missing. Run `cargo build`, or set SPILLWAY to the command's path.")
    return path.resolve()


@pytest.fixture(scope="session")
def serve(spillway: Path, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Callable[..., str]]:
    """`serve(model, *flags)` starts a server and gives its base URL, with no slash at the end.

    Each server has a state folder of its own, and runs until the tests end.
    """
    with ExitStack() as servers:

        def start(model: str | Path, *flags: str) -> str:
            state = tmp_path_factory.mktemp("state")
            return servers.enter_context(serving(spillway, model, list(flags), state)).url

        yield start
