"""Made-up vocabularies of the real sizes, with each family's markers and a plain chat template."""

import itertools
import string
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gguf import TokenType


def byte_spellings() -> list[str]:
    """Byte-level BPE spells a visible byte as itself, and the others from U+0100 on."""
    visible = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    others = itertools.count(0x100)
    return [chr(byte if byte in visible else next(others)) for byte in range(256)]


def words(space: str) -> Iterator[str]:
    """All strings of two letters or more, the shortest first. The first may be a space."""
    letters = string.ascii_lowercase
    for length in itertools.count(2):
        yield from map("".join, itertools.product(space + letters, *[letters] * (length - 1)))


@dataclass(frozen=True)
class Vocabulary:
    # llama.cpp's name for the way in which text is split.
    kind: str
    controls: str
    # Markers that are shown as text.
    markers: str
    bos: str
    eos: str
    # About as many as the real one has, because they take most of a tokenizer's memory.
    merges_per_token: int
    template: str

    def id(self, control: str) -> int:
        return self.controls.split().index(control)

    def metadata(self, size: int) -> dict[str, Any]:
        tokens = dict.fromkeys(self.controls.split(), TokenType.CONTROL)
        tokens |= dict.fromkeys(self.markers.split(), TokenType.USER_DEFINED)
        if self.kind == "gemma4":
            space = "\u2581"
            tokens |= {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
            singles = [space, "\n", *map(chr, range(0x21, 0x7F))]
        else:
            singles = byte_spellings()
            space = singles[ord(" ")]
        tokens |= dict.fromkeys(singles, TokenType.NORMAL)
        made_up = list(itertools.islice(words(space), size - len(tokens)))
        tokens |= dict.fromkeys(made_up, TokenType.NORMAL)
        merges = [
            f"{word[:cut]} {word[cut:]}"
            for word in made_up
            for cut in range(1, len(word))[-self.merges_per_token :]
        ]
        return {
            "tokenizer.ggml.model": "gemma4" if self.kind == "gemma4" else "gpt2",
            "tokenizer.ggml.pre": self.kind,
            "tokenizer.ggml.tokens": list(tokens),
            "tokenizer.ggml.token_type": [int(kind) for kind in tokens.values()],
            "tokenizer.ggml.merges": merges,
            "tokenizer.ggml.bos_token_id": self.id(self.bos),
            "tokenizer.ggml.eos_token_id": self.id(self.eos),
            "tokenizer.ggml.add_bos_token": self.kind == "gemma4",
            "tokenizer.chat_template": self.template,
        }


def template(turn: str, opening: str, start: str = "") -> str:
    return (
        f"{start}{{% for message in messages %}}{turn}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{opening}{{% endif %}}"
    )


def content(image: str) -> str:
    """A message's text, or its parts with `image` for each image."""
    return (
        "{% if message.content is string %}{{ message.content }}{% else %}"
        f"{{% for part in message.content %}}{{{{ part.text or '{image}' }}}}{{% endfor %}}"
        "{% endif %}"
    )


QWEN = Vocabulary(
    kind="qwen35",
    controls="<|endoftext|> <|im_start|> <|im_end|> <|vision_start|> <|vision_end|> <|image_pad|>",
    markers="<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>",
    bos="<|endoftext|>",
    eos="<|im_end|>",
    merges_per_token=1,
    template=template(
        turn="<|im_start|>{{ message.role }}\n"
        + content("<|vision_start|><|image_pad|><|vision_end|>")
        + "<|im_end|>\n",
        opening="<|im_start|>assistant\n",
    ),
)
GEMMA = Vocabulary(
    kind="gemma4",
    controls="<pad> <eos> <bos> <unk> <|turn> <turn|> <|think|> <|tool> <tool|>"
    " <|image> <|image|> <image|>",
    markers="<|channel> <channel|> <|tool_call> <tool_call|>"
    ' <|tool_response> <tool_response|> <|"|>',
    bos="<bos>",
    eos="<eos>",
    merges_per_token=2,
    template=template(
        start="{{ bos_token }}",
        turn="<|turn>{{ 'model' if message.role == 'assistant' else message.role }}\n"
        + content("<|image|>")
        + "<turn|>\n",
        opening="<|turn>model\n",
    ),
)
GLM = Vocabulary(
    kind="glm4",
    controls="<|endoftext|> [gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|>",
    markers="<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>"
    " <arg_key> </arg_key> <arg_value> </arg_value>",
    bos="[gMASK]",
    eos="<|user|>",
    merges_per_token=2,
    template=template(
        start="[gMASK]<sop>",
        turn="<|{{ message.role }}|>{{ message.content }}",
        opening="<|assistant|>",
    ),
)
HARMONY = Vocabulary(
    kind="gpt-4o",
    controls="<|startoftext|> <|endoftext|> <|start|> <|end|> <|message|> <|channel|>"
    " <|constrain|> <|return|> <|call|>",
    markers="",
    bos="<|startoftext|>",
    eos="<|return|>",
    merges_per_token=2,
    template=template(
        turn="<|start|>{{ message.role }}{{ '<|channel|>final' if message.role == 'assistant' }}"
        "<|message|>{{ message.content }}<|end|>",
        opening="<|start|>assistant",
    ),
)
