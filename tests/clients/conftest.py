"""The official clients, pointed at one server with the real Granite weights."""

from collections.abc import Callable

import anthropic
import ollama
import openai
import pytest
from questions import CONTEXT, GRANITE


@pytest.fixture(scope="session")
def granite(serve: Callable[..., str]) -> str:
    return serve(GRANITE, "--backend", "cpu", "--memory", "3.5GB", "--context", str(CONTEXT))


@pytest.fixture(scope="session")
def openai_client(granite: str) -> openai.OpenAI:
    return openai.OpenAI(
        base_url=f"{granite}/v1", api_key="unused", max_retries=0, _strict_response_validation=True
    )


@pytest.fixture(scope="session")
def anthropic_client(granite: str) -> anthropic.Anthropic:
    return anthropic.Anthropic(
        base_url=granite, api_key="unused", max_retries=0, _strict_response_validation=True
    )


@pytest.fixture(scope="session")
def ollama_client(granite: str) -> ollama.Client:
    return ollama.Client(granite, timeout=600)
