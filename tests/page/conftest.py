"""Opens the page of a real server in the Chromium that is on the PATH."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import Browser, BrowserContext, Page, expect, sync_playwright

from .chat_tab import MODEL, Tab

# Only a failing test waits this long.
TIMEOUT_MILLISECONDS = 20_000
expect.set_options(timeout=TIMEOUT_MILLISECONDS)
WINDOW = {"width": 1200, "height": 640}
SCRIPTED_ANSWERS = Path(__file__).with_name("scripted_answers.js")


@pytest.fixture(scope="session")
def url(serve: Callable[..., str]) -> str:
    return serve(MODEL, "--context", "512", "--threads", "1")


# Playwright's event loop must be gone before other folders' tests start their own.
@pytest.fixture(scope="package")
def browser() -> Iterator[Browser]:
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        pytest.fail("chromium is not on the PATH. Install it with `apt-get install chromium`.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])


@contextmanager
def profile(browser: Browser) -> Iterator[BrowserContext]:
    """An uncaught error in any of its tabs is a failure."""
    errors: list[str] = []
    with browser.new_context(viewport=WINDOW) as context:
        context.set_default_timeout(TIMEOUT_MILLISECONDS)
        context.on("weberror", lambda failure: errors.append(str(failure.error)))
        yield context
    assert errors == []


@pytest.fixture
def context(browser: Browser) -> Iterator[BrowserContext]:
    with profile(browser) as context:
        yield context


@pytest.fixture
def open_tab(context: BrowserContext, url: str) -> Callable[..., Tab]:
    """Opens tabs in a profile that is the test's own."""

    def open_tab(address: str = url, *, scripted: bool = True) -> Tab:
        page = context.new_page()
        if scripted:
            page.add_init_script(path=SCRIPTED_ANSWERS)
        page.goto(address)
        return Tab(page)

    return open_tab


# A profile takes longer to start than most tests take to run.
@pytest.fixture(scope="package")
def shared_page(browser: Browser) -> Iterator[Page]:
    with profile(browser) as context:
        context.add_init_script(path=SCRIPTED_ANSWERS)
        yield context.new_page()


@pytest.fixture
def tab(shared_page: Page, url: str) -> Tab:
    """A tab with nothing stored, whose answers the test writes."""
    # The chat page saves an unfinished answer as it is left, so it is left first.
    shared_page.goto(f"{url}/page/icon.svg")
    shared_page.evaluate("localStorage.clear()")
    shared_page.set_viewport_size(WINDOW)
    shared_page.emulate_media(color_scheme="light")
    shared_page.goto(url)
    return Tab(shared_page)
