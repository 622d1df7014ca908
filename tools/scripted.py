"""Writes a tiny model that says what it is told to, for tests that drive a real client.

Its layer adds nothing, so each token follows from the last alone. The template ends a prompt with
the cue of the first rule whose words are in the last question or result. The cue is followed
by that rule's answer, which is a single token or a few. A byte of any other text is about a token.
"""

import json
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np

TOKENIZER = Path(__file__).resolve().parent.parent / "fixtures/models/qwen3/hf/tokenizer.json"
END, FIRST_FREE, VOCABULARY = 297, 300, 352
WIDTH, HEAD, EXPERTS = 32, 32, 2

TEMPLATE = """
{%- for tool in tools or [] %}{{ tool.function.name }} {% endfor %}
{%- set last = namespace(text='') %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\\n' + (message.content or '') }}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>' + call.function | tojson + '</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\\n' }}
    {%- if message.role in ['user', 'tool'] %}{% set last.text = message.content %}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\\n' }}
    CUES
{%- endif %}
"""


@dataclass(frozen=True)
class Rule:
    words: str
    # One token, or several.
    answer: str | tuple[str, ...]
    # The answer repeats until something else ends it.
    endless: bool = False


def call(tool: str, **arguments: object) -> str:
    return f"<tool_call>\n{json.dumps({'name': tool, 'arguments': arguments})}\n</tool_call>"


def write(folder: Path, rules: list[Rule], context: int = 131_072) -> Path:
    """No two of the rules may have the same token. Where none applies, the answer is empty."""
    folder.mkdir()
    tokenizer = json.loads(TOKENIZER.read_text())
    # Each token is one of the directions, and the first direction leads to the end.
    embedding, head = np.zeros((2, VOCABULARY, WIDTH))
    embedding[:, 0] = head[END, 0] = 1
    free, directions = iter(range(FIRST_FREE, VOCABULARY)), iter(np.eye(WIDTH)[1:])
    for index, rule in enumerate(rules):
        answer = [rule.answer] if isinstance(rule.answer, str) else rule.answer
        tokens = {next(free): text for text in [f"<|cue{index}|>", *answer]}
        cue, *_, last = tokens
        for token, text in tokens.items():
            added = {"id": token, "content": text, "special": token == cue}
            tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | added)
            if token != last:
                embedding[token] = head[token + 1] = next(directions)
        if rule.endless:
            embedding[last] = embedding[cue]
    write_weights(folder / "model.safetensors", embedding, 16 * head)

    config = {
        "model_type": "qwen3_moe",
        "vocab_size": VOCABULARY,
        "max_position_embeddings": context,
        "num_hidden_layers": 1,
        "hidden_size": WIDTH,
        "head_dim": HEAD,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "num_experts": EXPERTS,
        "num_experts_per_tok": 1,
        "moe_intermediate_size": WIDTH,
        "norm_topk_prob": True,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000.0,
        "tie_word_embeddings": False,
        "eos_token_id": END,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
    cues = " ".join(
        f"{{%- {'elif' if index else 'if'} {json.dumps(rule.words)} in last.text %}}<|cue{index}|>"
        for index, rule in enumerate(rules)
    )
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("CUES", cues + "{% endif %}"))
    return folder


def write_weights(path: Path, embedding: np.ndarray, head: np.ndarray) -> None:
    tensors = {"model.embed_tokens": embedding, "lm_head": head, "model.norm": np.ones(WIDTH)}
    layer: dict[str, np.ndarray] = {"mlp.gate": np.zeros((EXPERTS, WIDTH))}
    layer |= {f"{place}_layernorm": np.ones(WIDTH) for place in ("input", "post_attention")}
    layer |= {f"self_attn.{part}_norm": np.ones(HEAD) for part in "qk"}
    layer |= {f"self_attn.{part}_proj": np.zeros((HEAD, WIDTH)) for part in "qkvo"}
    for expert in range(EXPERTS):
        for part in ("gate", "up", "down"):
            layer[f"mlp.experts.{expert}.{part}_proj"] = np.zeros((WIDTH, WIDTH))
    tensors |= {f"model.layers.0.{name}": values for name, values in layer.items()}

    header, data = {}, b""
    for name, values in tensors.items():
        start, data = len(data), data + values.astype("<f4").tobytes()
        entry = {"dtype": "F32", "shape": values.shape, "data_offsets": [start, len(data)]}
        header[f"{name}.weight"] = entry
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
