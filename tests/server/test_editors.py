"""Fill-in-the-middle, and tokens."""

import json
import shutil

import pytest
from dialects import events

from .wire import CONTEXT, TINY, connect, message, post

MARKERS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]
FIRST_MARKER = 299
ENDLESS = {"logit_bias": dict.fromkeys(range(295, FIRST_MARKER + len(MARKERS)), -100)}
SAMPLING = {"temperature": 0, "max_tokens": 12, **ENDLESS}


@pytest.fixture(scope="module")
def coder(serve, model, tmp_path_factory):
    """As in Qwen's own tokenizer, the markers are not special."""
    folder = tmp_path_factory.mktemp("coder") / "model"
    shutil.copytree(model, folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    added = tokenizer["added_tokens"][:4]
    for token, text in enumerate(MARKERS, FIRST_MARKER):
        added.append(added[0] | {"id": token, "content": text, "special": False})
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer | {"added_tokens": added}))
    with connect(serve(folder, *TINY)) as client:
        yield client


def complete(http, prompt, **fields):
    answer = post(http, "/v1/completions", {"prompt": prompt} | SAMPLING | fields)
    return answer["usage"]["prompt_tokens"], answer["choices"][0]["text"]


def test_a_suffix_is_laid_out_between_the_models_tokens(coder):
    expected = complete(coder, "<|fim_prefix|>a = <|fim_suffix|>\nb<|fim_middle|>")
    assert complete(coder, "a = ", suffix="\nb") == expected
    options = {"temperature": 0, "num_predict": 1}
    body = {"prompt": "a = ", "suffix": "\nb", "stream": False, "options": options}
    assert post(coder, "/api/generate", body)["prompt_eval_count"] == expected[0]
    assert "insert" in post(coder, "/api/show", {})["capabilities"]


def test_infill_has_the_layout_of_llama_cpp(coder):
    files = [{"filename": "a.py", "text": "one\n"}, {"text": "two\n"}]
    body = {"input_prefix": "x\n", "prompt": "y =", "input_suffix": "\nz", "input_extra": files}
    laid_out = (
        "<|repo_name|>myproject\n<|file_sep|>a.py\none\n<|file_sep|>tmp\ntwo\n<|file_sep|>filename\n"
        "<|fim_prefix|>x\ny =<|fim_suffix|>\nz<|fim_middle|>"
    )
    answer = post(coder, "/infill", body | SAMPLING)
    assert (answer["tokens_evaluated"], answer["content"]) == complete(coder, laid_out)
    streamed = coder.post("/infill", json=body | SAMPLING | {"stream": True}).content
    *pieces, last = events(streamed.splitlines())
    assert "".join(piece["content"] for piece in pieces) == answer["content"] and last["stop"]


def test_the_next_file_ends_a_middle_and_a_marker_in_the_text_stays_text(coder):
    for marker in [*MARKERS, "<|endoftext|>"]:
        assert complete(coder, marker, suffix=marker)[0] > 15
    assert complete(coder, "a", suffix="b", logit_bias={FIRST_MARKER + 4: 100})[1] == ""


def test_a_suggestion_ends_where_it_leaves_its_block_or_at_a_line_after_its_time(coder):
    (newline,) = post(coder, "/tokenize", {"content": "\n"})["tokens"]
    body = {"input_prefix": "a", "logit_bias": {newline: 100}}
    whole = post(coder, "/infill", body | {"n_predict": 3})
    indented = post(coder, "/infill", body | {"n_indent": 2})
    assert (whole["content"], indented["content"], indented["stop_type"]) == (
        "\n\n\n",
        "\n",
        "limit",
    )
    timed = post(coder, "/infill", body | {"t_max_predict_ms": 1})
    assert (
        max(len(timed["content"]), timed["tokens_predicted"], indented["tokens_predicted"]) < 1000
    )
    assert post(coder, "/infill", body | {"n_predict": 0})["content"] == ""


def test_a_model_without_the_tokens_says_so(http):
    between = {"prompt": "a", "suffix": "b"}
    for path, body in [("/v1/completions", between), ("/api/generate", between), ("/infill", {})]:
        refused = http.post(path, json=body)
        assert refused.status_code == 400 and "no tokens for fill-in-the-middle" in refused.text


def test_text_goes_to_tokens_and_back_in_either_spelling(http):
    text = "Grüße<|im_end|>"
    tokens = post(http, "/tokenize", {"content": text})["tokens"]
    counted = {"count": len(tokens), "max_model_len": CONTEXT, "tokens": tokens}
    assert tokens[-1] == 297 and post(http, "/tokenize", {"prompt": text}) == counted
    assert 297 not in post(http, "/tokenize", {"content": text, "parse_special": False})["tokens"]
    assert post(http, "/detokenize", {"tokens": tokens}) == {"content": text, "prompt": text}
    assert http.post("/detokenize", json={"tokens": [9999]}).status_code == 400

    pieces = post(http, "/tokenize", {"content": text, "with_pieces": True})["tokens"]
    spelled = [piece["piece"] for piece in pieces]
    assert (
        b"".join(it.encode() if isinstance(it, str) else bytes(it) for it in spelled)
        == text.encode()
    )

    body = {"messages": [message("user", text)], "max_tokens": 1}
    usage = post(http, "/v1/chat/completions", body)["usage"]
    assert post(http, "/tokenize", body)["count"] == usage["prompt_tokens"]
