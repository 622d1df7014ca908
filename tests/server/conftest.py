"""A tiny random model that reasons and calls tools. A byte of text is about a token."""

import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import httpx
import pytest

from .wire import CONTEXT, FIXTURES, TINY, connect


@pytest.fixture(scope="session")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("models") / "reasoner"
    shutil.copytree(FIXTURES / "models/qwen35/hf", folder)
    shutil.copy(Path(__file__).with_name("reasoning.jinja"), folder / "chat_template.jinja")
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["max_position_embeddings"] = CONTEXT
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="session")
def url(serve: Callable[..., str], model: Path) -> str:
    return serve(model, *TINY)


@pytest.fixture
def http(url: str) -> Iterator[httpx.Client]:
    with connect(url) as client:
        yield client
