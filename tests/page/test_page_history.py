"""Conversations are kept in the browser, and none is lost in silence."""

import json
from collections.abc import Callable

from playwright.sync_api import expect

from .chat_tab import Tab


def test_conversations_survive_a_reload_and_deleting_can_be_undone(tab: Tab) -> None:
    tab.exchange("Old", "A")
    tab.new_chat()
    tab.send("New")
    tab.delta(content="Half")
    expect(tab.text).to_have_text("Half")
    tab.page.reload()
    expect(tab.history).to_have_text(["New", "Old"])
    expect(tab.text).to_have_text("Half")
    expect(tab.answer.locator(".stats")).to_have_text("Unfinished")

    tab.button("Delete: Old").click()
    tab.button("Undo").click()
    expect(tab.text).to_have_text("A")
    tab.button("Delete: New").click()
    tab.page.reload()
    expect(tab.history).to_have_text(["Old"])


def test_an_answer_goes_on_in_its_own_conversation_until_that_is_deleted(tab: Tab) -> None:
    tab.send("Slow")
    tab.new_chat()
    tab.delta(content="Still here")
    tab.history.click()
    expect(tab.text).to_have_text("Still here")
    tab.button("Delete: Slow").click()
    assert tab.page.evaluate("asked[0].signal.aborted")
    tab.page.reload()
    expect(tab.history).to_have_count(0)


def test_two_tabs_keep_each_others_work(open_tab: Callable[..., Tab]) -> None:
    one, two = open_tab(), open_tab()
    one.exchange("From one", "A")
    two.exchange("From two", "B")
    expect(one.history).to_have_text(["From two", "From one"])

    # Now both write to the same conversation at once.
    two.history.last.click()
    one.send("One goes on")
    expect(two.questions).to_have_text(["From one", "One goes on"])
    two.exchange("Two goes on", "C")
    expect(two.text).to_have_text("C")
    one.delta(content="D")
    one.finish()
    expect(one.notices).to_contain_text("Another tab changed this conversation")
    one.page.reload()
    expect(one.text).to_have_text("D")
    expect(one.history).to_have_text(["From one", "From one", "From two"])
    one.history.first.click()
    expect(one.text).to_have_text("C")


def test_a_full_store_is_reported_and_saving_resumes_when_there_is_room(tab: Tab) -> None:
    tab.exchange("Large", "word " * 400)
    tab.page.evaluate(
        """() => {
            for (let size = 1 << 23; size > 0; size >>= 1) {
                try { localStorage.setItem(`filler${size}`, "x".repeat(size)); } catch {}
            }
        }"""
    )
    tab.new_chat()
    tab.exchange("Small", "Kept")
    expect(tab.notices).to_contain_text("storage is full")
    tab.button("Delete: Large").click()
    expect(tab.notices).not_to_contain_text("storage is full")
    tab.page.reload()
    expect(tab.text).to_have_text("Kept")


def test_records_that_are_damaged_or_newer_are_reported_and_left_alone(tab: Tab) -> None:
    record = {"revision": "r", "updated": 1, "messages": [{"role": "user", "content": "Kept"}]}
    stored = {
        "spillway.conversation.current": json.dumps(record | {"version": 1}),
        "spillway.conversation.newer": json.dumps(record | {"version": 2}),
        "spillway.conversation.shape": json.dumps(record | {"version": 1, "messages": [None]}),
        "spillway.conversation.cut": '{"version": 1, "mess',
        "spillway.settings": "{",
    }
    tab.page.evaluate("(stored) => { Object.assign(localStorage, stored); }", stored)
    tab.page.reload()
    expect(tab.history).to_have_text(["Kept"])
    expect(tab.notices).to_contain_text("from a newer Spillway: 3.")
    assert tab.page.evaluate("({ ...localStorage })") == stored
