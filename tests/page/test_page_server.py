"""The page against the real server, with a tiny model that answers with noise."""

import re
from collections.abc import Callable
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import BrowserContext, Error, expect

from .chat_tab import MODEL, Tab

FIGURES = re.compile(r"\d+ tokens?.* · \d+ read.* · \d+ cached")


def test_a_real_answer_is_shown_and_the_engine_panel_follows(
    open_tab: Callable[..., Tab], context: BrowserContext, url: str
) -> None:
    requested: list[str] = []
    complaints: list[str] = []
    context.on("request", lambda request: requested.append(request.url))
    context.on("console", lambda message: complaints.append(message.text))
    tab = open_tab(scripted=False)
    tab.send("Hello")
    expect(tab.answer.locator(".stats")).to_contain_text(FIGURES)
    tab.button("Regenerate").click()
    expect(tab.answer.locator(".stats")).to_contain_text(re.compile(r"· [1-9]\d* cached"))

    status = httpx.get(f"{url}/status").json()
    expect(tab.page.locator("h1#model")).to_have_text(status["model"])
    expect(tab.page.locator("#hit-rate")).to_have_text(re.compile(r"\d+%"))
    expect(tab.page.locator("#heat-map")).to_have_accessible_name(
        f"Map of 2 layers × 12 experts: {status['cached_experts']} of 24 are in memory"
    )
    assert all(address.startswith(f"{url}/") for address in requested)
    assert complaints == []


def test_every_file_is_served_with_its_type_and_the_policy(url: str) -> None:
    folder = Path(__file__).parents[2] / "crates/server/page"
    types = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
    with httpx.Client(base_url=url) as client:
        for file in folder.rglob("[!.]*.*"):
            name = file.relative_to(folder).as_posix()
            response = client.get("/" if name == "index.html" else f"/page/{name}")
            assert response.content == file.read_bytes(), name
            assert response.headers["content-type"].startswith(types.get(file.suffix, "image/svg"))
            assert response.headers["x-content-type-options"] == "nosniff"
        policy = client.get("/").headers["content-security-policy"].split("; ")
    assert {"default-src 'none'", "script-src 'self'", "frame-ancestors 'none'"} <= set(policy)


def test_the_policy_refuses_markup_even_from_the_pages_own_code(tab: Tab) -> None:
    with pytest.raises(Error, match="TrustedHTML"):
        tab.page.evaluate("document.body.innerHTML = '<b>'")


def test_a_full_context_and_a_missing_server_are_explained(open_tab: Callable[..., Tab]) -> None:
    tab = open_tab(scripted=False)
    tab.send("word " * 1000)
    expect(tab.answer.locator(".failure")).to_contain_text("does not fit in the context")
    tab.page.context.set_offline(True)
    tab.button("Try again").click()
    expect(tab.answer.locator(".failure")).to_contain_text("The server is not answering")
    expect(tab.page.locator("#activity")).to_have_text("Offline")


def test_the_key_is_asked_for_until_it_is_right(
    open_tab: Callable[..., Tab], serve: Callable[..., str]
) -> None:
    address = serve(MODEL, "--context", "128", "--threads", "1", "--api-key", "sesame")
    tab = open_tab(address, scripted=False)
    key = tab.page.get_by_label("API key")
    key.fill("wrong")
    key.press("Enter")
    expect(tab.page.get_by_text("The server refused that key.")).to_be_visible()
    tab.button("Cancel").click()
    tab.send("Hello")
    key.fill("sesame")
    key.press("Enter")
    expect(tab.answer.locator(".stats")).to_contain_text(FIGURES)
    assert "sesame" not in tab.page.evaluate("JSON.stringify(localStorage)")


def test_the_panel_draws_the_status_and_polls_only_while_it_is_visible(
    open_tab: Callable[..., Tab], context: BrowserContext, url: str
) -> None:
    status = httpx.get(f"{url}/status").json() | {
        "memory_bytes": 4_000_000_000,
        "dense_bytes": 1_500_000_000,
        "expert_cache_bytes": 2_000_000_000,
        "conversation_bytes": 200_000_000,
        "layers": 2,
        "experts": 4,
        "expert_heat": [0, 255, 1, 0],
        "expert_hits": 30,
        "expert_misses": 10,
    }
    context.route("**/status", lambda route: route.fulfill(json=status))
    context.clock.install()
    page = open_tab().page
    expect(page.locator("#other-bytes")).to_have_text("300 MB")
    expect(page.locator("#hit-rate")).to_have_text("75%")
    [empty, hot, cold, also_empty] = page.locator("#heat-map").evaluate(
        """(map) => [[1, 1], [3, 1], [1, 3], [3, 3]].map(([x, y]) => map.getContext("2d")
            .getImageData(map.width * x / 4, map.height * y / 4, 1, 1).data[3])"""
    )
    assert also_empty == empty < cold < hot

    # A rate covers the time since the last poll.
    status |= {"expert_hits": 39, "expert_misses": 11}
    expect(page.locator("#hit-rate")).to_have_text("90%")

    toggle = page.get_by_role("button", name="Engine", exact=True)
    toggle.click()
    page.evaluate("() => { window.polls = 0; window.fetch = () => new Promise(() => polls++); }")
    page.clock.run_for(10_000)
    assert page.evaluate("polls") == 0
    toggle.click()
    page.clock.run_for(2000)
    assert page.evaluate("polls") == 1
