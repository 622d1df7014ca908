"""The engine panel and the header show the server that is there now, or nothing."""

import re
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

import httpx
import pytest
from playwright.sync_api import BrowserContext, Page, expect
from serving import serving

from .chat_tab import MODEL, Tab

FLAGS = ["--backend", "cpu", "--context", "128", "--threads", "1"]
NUMBER = re.compile(r"\d")
UNITS = {"kB": 1e3, "MB": 1e6, "GB": 1e9}


@pytest.fixture
def status(context: BrowserContext, url: str) -> dict[str, Any]:
    """What the test's tabs get from /status: the real one with no recent work, until changed."""
    status = httpx.get(f"{url}/status").json()
    status["recent"] = [dict.fromkeys(work, 0) for work in status.get("recent", [])]
    context.route("**/status", lambda route: route.fulfill(json=status))
    return status


def bars(page: Page) -> list[int]:
    """The age in seconds of each bar of the chart."""
    return page.locator("#trend").evaluate(
        """(chart) => [...Array(60).keys()].filter((age) => chart.getContext("2d")
            .getImageData(chart.width * (59.4 - age) / 60, chart.height - 1, 1, 1).data[3] > 128)"""
    )


def expect_no_figures(page: Page) -> None:
    expect(page.locator("#engine strong, #engine dd").filter(has_text=NUMBER)).to_have_count(0)
    assert bars(page) == []


def test_the_chart_has_an_answer_that_ended_before_the_panel_opened(
    open_tab: Callable[..., Tab],
) -> None:
    tab = open_tab(scripted=False)
    tab.button("Engine").click()
    tab.send("Hello")
    tab.wait_for_end()
    # Until a poll that was due when the panel closed has passed.
    tab.page.wait_for_timeout(1500)
    tab.button("Engine").click()
    expect(tab.page.locator("#decode-rate")).to_have_text(NUMBER)
    assert bars(tab.page)


def test_rates_are_those_of_the_latest_work_and_never_of_the_totals(
    open_tab: Callable[..., Tab], status: dict[str, Any]
) -> None:
    totals = ("generated_tokens", "decode_seconds", "prompt_tokens", "prefill_seconds")
    status |= dict.fromkeys((*totals, "expert_hits", "disk_bytes_read"), 900)
    page = open_tab().page
    expect(page.locator("#activity")).to_have_text("Idle")
    rates = page.locator("#decode-rate, #prefill-rate, #reuse, #hit-rate, #disk-rate")
    expect(rates).to_have_text(["–", "–", "–", "–", "0 MB/s"])

    decoding = {"decode_tokens": 8, "generated_tokens": 8, "expert_hits": 9, "expert_misses": 1}
    status["recent"][-41] |= decoding | {"decode_seconds": 1, "expert_misses": 50}
    status["recent"][-21] |= {"started_tokens": 400, "cached_tokens": 100}
    status["recent"][-20] |= {"prefill_tokens": 300, "prefill_seconds": 2}
    status["recent"][-2] |= decoding | {"decode_seconds": 0.5, "disk_bytes_read": 6e6}
    expect(rates).to_have_text(["16.0", "150", "25%", "90%", "2 MB/s"])
    expect(page.locator(".age")).to_have_text(["", ", 19 s ago", ", 20 s ago", ""])
    assert bars(page) == [1, 40]


@pytest.mark.parametrize("way", ["closed", "hidden"])
def test_a_panel_that_was_out_of_sight_comes_back_with_no_old_figures(
    open_tab: Callable[..., Tab], status: dict[str, Any], way: str
) -> None:
    status["recent"][-1] |= {"generated_tokens": 8, "decode_tokens": 8, "decode_seconds": 1}
    tab = open_tab()
    expect(tab.page.locator("#decode-rate")).to_have_text("8.0")
    flip_tab = """() => {
        Object.defineProperty(document, "hidden", { value: !document.hidden, configurable: true });
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    flip = tab.button("Engine").click if way == "closed" else lambda: tab.page.evaluate(flip_tab)
    flip()
    status["recent"][-1] = status["recent"][0]
    tab.page.evaluate("() => { window.fetch = () => new Promise(() => {}); }")
    flip()
    expect_no_figures(tab.page)


@pytest.mark.parametrize("budget", [[], ["--memory", "300MB"]], ids=["automatic", "fixed"])
def test_the_shares_of_memory_add_up_to_what_is_in_use(
    open_tab: Callable[..., Tab], spillway: Path, tmp_path: Path, budget: list[str]
) -> None:
    with serving(spillway, MODEL, FLAGS + budget, tmp_path) as server:
        server.ask("/v1/completions", {"prompt": "Hello", "max_tokens": 5})
        page = open_tab(server.url).page
        expect(page.locator("#resident")).to_have_text(NUMBER)
        texts = page.locator("#resident, .legend dd").all_inner_texts()
    used, *shares = (float(number) * UNITS[unit] for number, unit in map(str.split, texts))
    assert sum(shares) == pytest.approx(used, abs=2e6)
    assert all(shares)


def test_the_panel_draws_only_the_experts_that_are_cached(
    open_tab: Callable[..., Tab], status: dict[str, Any]
) -> None:
    status |= {"backend": "cpu", "on_gpu": False, "memory_bytes": 13e9, "resident_bytes": 3e9}
    status |= {"dense_bytes": 1.5e9, "expert_cache_bytes": 2e9, "conversation_bytes": 2e8}
    status |= {"layers": 2, "experts": 4, "expert_slots": 4, "cached_experts": 2}
    status |= {"expert_heat": [0, 255, 1, 0]}
    page = open_tab().page
    expect(page.locator(".legend dd")).to_have_text(["1.50 GB", "1.00 GB", "200 MB", "300 MB"])
    [empty, hot, cold, also_empty] = page.locator("#heat-map").evaluate(
        """(map) => [[1, 1], [3, 1], [1, 3], [3, 3]].map(([x, y]) => map.getContext("2d")
            .getImageData(map.width * x / 4, map.height * y / 4, 1, 1).data[3])"""
    )
    assert also_empty == empty < cold < hot


def test_a_suspended_or_restarted_server_leaves_no_figures_behind(
    open_tab: Callable[..., Tab], spillway: Path, tmp_path: Path
) -> None:
    with serving(spillway, MODEL, FLAGS, tmp_path) as server:
        server.ask("/v1/completions", {"prompt": "Hello", "max_tokens": 20, "temperature": 0})
        page = open_tab(server.url).page
        expect(page.locator("#decode-rate")).to_have_text(NUMBER)
        server.process.send_signal(signal.SIGSTOP)
        expect(page.locator("#activity")).to_have_text("Offline")
        expect_no_figures(page)
        expect(page.locator("h1#model")).to_have_text("Spillway")
        server.process.send_signal(signal.SIGCONT)
        expect(page.locator("#decode-rate")).to_have_text(NUMBER)
    with serving(spillway, MODEL.parents[1] / "qwen35/q8_0.gguf", FLAGS, tmp_path, server.port):
        expect(page.locator("h1#model")).to_have_text("q8_0")
        expect(page.locator("#decode-rate, #prefill-rate, #hit-rate")).to_have_text(["–"] * 3)
        assert bars(page) == []


def test_the_header_follows_a_change_of_model_while_the_panel_is_closed(
    open_tab: Callable[..., Tab], context: BrowserContext, status: dict[str, Any]
) -> None:
    context.clock.install()
    tab = open_tab()
    header = tab.page.locator("h1#model")
    expect(header).to_have_text(status["model"])
    tab.button("Engine").click()
    tab.page.evaluate(
        """() => {
            const { fetch } = window;
            window.polls = 0;
            window.fetch = (...request) => (polls++, fetch(...request));
        }"""
    )
    tab.page.clock.run_for(5000)
    assert tab.page.evaluate("polls") <= 1

    status["model"] = "second"
    tab.page.clock.run_for(15_000)
    expect(header).to_have_text("second")
    # Naming the model that it last saw would make a server with --switch load that again.
    status["model"] = "third"
    tab.exchange("Hello", "A")
    assert "model" not in tab.requests()[0]
    expect(header).to_have_text("third", timeout=10_000)

    status["closed"] = True
    tab.button("Engine").click()
    expect(tab.page.locator("#activity")).to_have_text("No model is loaded")
    expect(header).to_have_text("Spillway")
    expect_no_figures(tab.page)


def test_a_model_is_picked_only_where_there_are_several(
    open_tab: Callable[..., Tab], status: dict[str, Any]
) -> None:
    tab = open_tab()
    picker = tab.page.get_by_role("combobox", name="Model")
    expect(tab.page.locator("h1#model")).to_have_text(status["model"])
    expect(picker).to_be_hidden()
    status["models"] = [status["model"], "<b>other</b>"]
    expect(picker).to_have_value(status["model"])
    picker.select_option("<b>other</b>")
    expect(tab.page.locator("#model-facts")).to_have_text("Loads with the next message")
    tab.exchange("Hello", "A")
    assert tab.requests()[0]["model"] == "<b>other</b>"
