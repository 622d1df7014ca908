"""The least that a client needs to know of each dialect: how to ask, and where the answer is."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]


@dataclass(frozen=True)
class Question:
    system: str
    user: str
    seed: int
    max_tokens: int

    def messages(self) -> list[Json]:
        return [{"role": "system", "content": self.system}, {"role": "user", "content": self.user}]

    def sampling(self, limit: str) -> Json:
        return {"seed": self.seed, "temperature": 1, limit: self.max_tokens}

    def greedy(self, limit: str) -> Json:
        """For the dialects that have no seed."""
        return {"temperature": 0, limit: self.max_tokens}


@dataclass(frozen=True)
class Text:
    """In two parts, since only a stream shows in which order they were written."""

    reasoning: str = ""
    content: str = ""

    def __bool__(self) -> bool:
        return bool(self.reasoning or self.content)


def joined(texts: Iterable[Text]) -> Text:
    parts = list(texts)
    return Text("".join(one.reasoning for one in parts), "".join(one.content for one in parts))


@dataclass(frozen=True)
class Dialect:
    path: str
    prompt_field: str
    fields: Callable[[Question], Json]
    whole_text: Callable[[Json], Text]
    event_text: Callable[[Json], Text]
    is_last_event: Callable[[Json], bool]

    def body(self, question: Question, stream: bool) -> Json:
        return {"model": "any", "stream": stream} | self.fields(question)


def strings(value: Json, *names: str) -> str:
    return "".join(text for name in names if isinstance(text := value.get(name), str))


def text_of(value: Json, reasoning: str, *content: str) -> Text:
    return Text(strings(value, reasoning), strings(value, *content))


def choices_text(value: Json) -> Text:
    parts = (one.get("message") or one.get("delta") or one for one in value["choices"])
    return joined(text_of(part, "reasoning_content", "content", "text") for part in parts)


def is_last_choice(event: Json) -> bool:
    return any(choice.get("finish_reason") for choice in event["choices"])


def typed_text(kind: str, text: str) -> Text:
    return Text(reasoning=text) if "reasoning" in kind else Text(content=text)


def output_delta(event: Json) -> Text:
    is_text = event["type"].endswith("_text.delta")
    return typed_text(event["type"], event["delta"]) if is_text else Text()


def output_text(response: Json) -> Text:
    parts = (part for item in response["output"] for part in item.get("content", []))
    return joined(typed_text(part["type"], part["text"]) for part in parts)


def ollama_text(value: Json) -> Text:
    return text_of(value.get("message", value), "thinking", "content", "response")


CHAT = Dialect(
    "/v1/chat/completions",
    "messages",
    lambda question: {"messages": question.messages()} | question.sampling("max_tokens"),
    choices_text,
    choices_text,
    is_last_choice,
)

DIALECTS = [
    CHAT,
    Dialect(
        "/v1/completions",
        "prompt",
        lambda question: (
            {"prompt": f"{question.system}\n{question.user}"} | question.sampling("max_tokens")
        ),
        choices_text,
        choices_text,
        is_last_choice,
    ),
    Dialect(
        "/v1/responses",
        "input",
        lambda question: {"input": question.messages()} | question.greedy("max_output_tokens"),
        output_text,
        output_delta,
        lambda event: event["type"] in ("response.completed", "response.incomplete"),
    ),
    Dialect(
        "/v1/messages",
        "messages",
        lambda question: (
            {"system": question.system, "messages": question.messages()[1:]}
            | question.greedy("max_tokens")
        ),
        lambda message: joined(text_of(part, "thinking", "text") for part in message["content"]),
        lambda event: text_of(event.get("delta", {}), "thinking", "text"),
        lambda event: event["type"] == "message_stop",
    ),
    Dialect(
        "/api/chat",
        "messages",
        lambda question: {
            "messages": question.messages(),
            "options": question.sampling("num_predict"),
        },
        ollama_text,
        ollama_text,
        lambda event: event["done"],
    ),
    Dialect(
        "/api/generate",
        "prompt",
        lambda question: {
            "system": question.system,
            "prompt": question.user,
            "options": question.sampling("num_predict"),
        },
        ollama_text,
        ollama_text,
        lambda event: event["done"],
    ),
]


def events(lines: Iterable[bytes]) -> Iterator[Json]:
    """The objects in a stream of server-sent events, or of JSON lines."""
    for line in lines:
        data = line.removeprefix(b"data: ")
        if data.startswith(b"{"):
            yield json.loads(data)


def error_message(path: str, body: bytes) -> str:
    """Raises if the error is not in the shape of the route's dialect."""
    error = json.loads(body)["error"]
    message = error if path.startswith("/api/") else error["message"]
    if not isinstance(message, str) or not message:
        raise ValueError(f"an error without a message: {body!r}")
    return message
