"""Attaching images, against a server whose model has a vision tower."""

from collections.abc import Callable
from pathlib import Path

import pytest
from playwright.sync_api import expect

from .chat_tab import Tab

IMAGES = Path(__file__).parents[2] / "fixtures/images"
SMALL = IMAGES / "files/wide.png"


@pytest.fixture(scope="module")
def seeing(serve: Callable[..., str]) -> str:
    return serve(IMAGES / "qwen35/hf", "--context", "256", "--threads", "1", "--image-tokens", "64")


def attach(tab: Tab, *files: tuple[str, bytes]) -> None:
    with tab.page.expect_file_chooser() as chooser:
        tab.button("Attach images").click()
    chosen = [{"name": name, "mimeType": "image/png", "buffer": file} for name, file in files]
    chooser.value.set_files(chosen)


def test_an_image_is_sent_shown_and_kept(open_tab: Callable[..., Tab], seeing: str) -> None:
    tab = open_tab(seeing, scripted=False)
    # Padding makes the second too long to be kept as it is.
    attach(tab, ("a.png", SMALL.read_bytes()), ("b.png", SMALL.read_bytes() + bytes(300_000)))
    expect(tab.page.locator("#attached img")).to_have_count(2)
    with tab.page.expect_request("**/chat/completions") as request:
        tab.send("")
    tab.wait_for_end()
    parts = request.value.post_data_json["messages"][0]["content"]
    kinds = [part["image_url"]["url"].split(";")[0] for part in parts[:2]]
    assert kinds == ["data:image/png", "data:image/jpeg"]
    expect(tab.answer.locator(".stats")).to_contain_text("read")
    expect(tab.page.locator("#attached")).to_be_hidden()

    tab.page.reload()
    expect(tab.page.get_by_role("img", name="Image 2")).to_have_js_property("naturalWidth", 122)


def test_an_image_can_be_removed_and_another_file_is_refused(
    open_tab: Callable[..., Tab], seeing: str
) -> None:
    tab = open_tab(seeing)
    attach(tab, ("a.png", SMALL.read_bytes()), ("notes.png", b"text"))
    expect(tab.notices).to_contain_text("notes.png is not an image")
    tab.button("Remove image 1").click()
    tab.send("Hello")
    assert tab.requests()[0]["messages"] == [{"role": "user", "content": "Hello"}]


def test_a_model_without_a_tower_offers_no_images(tab: Tab) -> None:
    expect(tab.page.locator("#model-facts")).to_contain_text("context")
    expect(tab.page.locator("#attach")).to_be_hidden()
