"""What every dialect is asked. The texts are shared, so that most prompts are read only once."""

from typing import Literal

from pydantic import BaseModel

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
CONTEXT = 2048
# No server has this name, and any name is served by the loaded model.
MODEL = "any-model"

SYSTEM = "Answer in one short sentence."
CAPITAL = "What is the capital of France?"
FOLLOW_UP = "And of Italy?"
TOO_LONG = "word " * 2 * CONTEXT

WEATHER = "What is the weather in Paris?"
FORECAST = '{"temperature": "17 C"}'
WEATHER_TOOL = {
    "name": "get_weather",
    "description": "Get the weather in a city",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    },
}


class Place(BaseModel):
    city: str
    continent: Literal["Europe", "Asia"]


def user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


def conversation(text: str) -> list[dict[str, str]]:
    return [{"role": "system", "content": SYSTEM}, user(text)]
