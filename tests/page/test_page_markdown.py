"""Answers are Markdown, and nothing in them is ever markup."""

import re
from html.parser import HTMLParser
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import Page, expect

from .chat_tab import Tab

DOCUMENTS = [
    "# One\n## Two ##\n###### Six\n####### seven\n#hash\n\nUnder\n===\n\nLine\n---\n\n* * *",
    "*a* **b** ***c*** _d_ __e__ ~~f~~ *a **b** c* **a *b* c** *a**b**c* **(a)** **b:** c",
    "snake_case_name, 2 * 3 * 4, **open, ~5 to ~6, a_b_ and \\*plain\\* \\q",
    "`a*b*` and `` a`b `` and `<b>` and ``` open and &amp; &lt; &#65; &#x42; &nope;",
    '[a](https://a.test/x_(y) "t") [**b** `]`](http://b.test/) <https://c.test/> [d] [e](',
    "- a\n- b\n  - c\n    - d\n- e\nlazy\n\n3. x\n4. y\n\n   more\n\nafter",
    "Steps:\n1. Run\n   ```sh\n   ls -l\n\n     pwd\n   ```\n2. Look\n\t- closely",
    "> quoted\n> > twice\n>\n> - item\n\nIt was in\n1990. Then came more.",
    "````md\n```py\nx = 1\n```\n````\n~~~\n*a*\n~~~\n```rust\nfn f<'a>() { /* open",
    "Before\n| a | b |\n|:--|--:|\n| `x` | y \\| z |\n| **1** | 2 |\n\na | b\n--- | ---\n1 | 2",
    "a\r\n\r\n- b\r\n- c\r\n\r\n```\r\nd\r\n```\r\n",
    "<b>bold</b> <!-- note --> <br> 你好 **世界** 🙂",
]

INJECTIONS = [
    "<script>window.hacked = 1</script>",
    "<img src=/leak onerror='window.hacked = 1'>",
    "<svg onload=alert(1)><style>* { display: none }</style><iframe src=/leak>",
    "[a](javascript:alert(1)) [b](JaVaScRiPt:alert(1)) [c](<java\tscript:alert(1)>)",
    "[d](&#106;avascript:alert(1)) [e](\x01javascript:alert(1)) <javascript:alert(1)>",
    "[f](data:text/html,x) [g](/leak) [h](//a.test) [i](file:///x) [j](blob:x)",
    '[k](https://a.test/"onclick="alert(1)) ![l](https://a.test/leak.png)',
    '```"><img src=/leak>\n</code></pre><img src=/leak>\n```',
    "```constructor\n__proto__\n```\n&lt;img src=/leak&gt;",
    "| <img src=/leak> |\n|---|\n| <br onclick=alert(1)> |",
]

# Each is repeated to 200,000 characters. Work that grows with the square of the length
# would take minutes, and depth that grows with it would overflow the stack.
HOSTILE = [
    *"*_`~[]<>|#\\ ",
    *["*a ", "a* ", "**a*", "[a](", "[](a(", '[](a "', "![", "<http://a", "http://a.", "&#"],
    *["> ", "- ", "1. ", "> - ", "`a``b", "|-", "\t", "a\n", " \n", "'''", "/* ", '\\"', "\\\n"],
]


class Outline(HTMLParser):
    """The structure and words of some HTML, without what is a matter of presentation."""

    def __init__(self, html: str) -> None:
        super().__init__()
        self.pieces: list[str] = []
        self.feed(re.sub(r"<figcaption>.*?</figcaption>", "", html))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        kept = [value for name, value in attrs if name in ("href", "start") and value != "1"]
        self.mark(tag, f"<{tag} {kept}>")

    def handle_endtag(self, tag: str) -> None:
        self.mark(tag, "" if tag == "hr" else f"</{tag}>")

    def handle_data(self, data: str) -> None:
        self.pieces.append(data)

    def mark(self, tag: str, text: str) -> None:
        if tag != "span":
            self.pieces.append(" " if tag in ("p", "div", "figure") else f" {text} ")

    def words(self) -> list[str]:
        return "".join(self.pieces).split()


@pytest.fixture
def probe(tab: Tab) -> Page:
    tab.page.evaluate(Path(__file__).with_name("markdown_probe.js").read_text())
    return tab.page


def test_markdown_has_the_structure_that_markdown_it_gives(probe: Page) -> None:
    oracle = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
    rendered = probe.evaluate("(all) => all.map((text) => render(text).innerHTML)", DOCUMENTS)
    for document, html in zip(DOCUMENTS, rendered, strict=True):
        assert Outline(html).words() == Outline(oracle.render(document)).words(), document


def test_streaming_by_the_character_ends_like_rendering_at_once(probe: Page) -> None:
    pieces = [*"\n\n\n\n*_`|->#=a1. []\t", "```", "\n- ", "\n1. ", "|-|\n", "|a|\n", "(http://a)"]
    differing = probe.evaluate(
        """([fixed, pieces]) => [...fixed, ...randomTexts(pieces, 600, 30)].filter((text) => {
            const steps = Array.from(text.split(""), (_, at) => text.slice(0, at + 1));
            return !render(...steps).isEqualNode(render(text));
        })""",
        [DOCUMENTS, pieces],
    )
    assert differing == []


def test_hostile_answers_render_and_keep_their_end(probe: Page) -> None:
    # The result goes through the title, so that a parser which never ends fails the test.
    probe.evaluate(
        """(units) => void import("/page/markdown/blocks.js").then(({ parseBlocks }) => {
            const ends = (tree) => tree.includes?.("END") ?? ends(tree.children.at(-1));
            const fill = (unit) => unit.repeat(200_000 / unit.length);
            const texts = units.flatMap((unit) => [fill(unit), "```py\\n" + fill(unit)]);
            texts.push(fill("*a ") + fill(" a*"), fill("[") + fill("a](http://a)"));
            const broken = texts
                .filter((text) => !ends(parseBlocks([...text.split("\\n"), "END"]).at(-1).tree))
                .map((text) => text.slice(0, 20));
            document.title = JSON.stringify(broken);
        })""",
        HOSTILE,
    )
    expect(probe).to_have_title("[]", timeout=60_000)


def test_an_answer_cannot_inject_markup_or_load_anything(tab: Tab) -> None:
    requested: list[str] = []
    tab.page.on("request", lambda request: requested.append(request.url))
    attack = "\n\n".join(INJECTIONS)
    tab.send(attack)
    tab.delta(reasoning_content=attack, content=attack)
    tab.finish()
    tab.answer.locator("summary").click()
    expect(tab.page.locator(".markdown table")).to_have_count(2)

    found = tab.page.locator(".markdown *").evaluate_all(
        "(all) => all.flatMap((element) => [element.localName, ...element.getAttributeNames()])"
    )
    tags = "p a figure figcaption span button pre code div table thead tbody tr th td"
    attributes = "href title target rel type aria-label tabindex class"
    assert set(found) == set(f"{tags} {attributes}".split())
    assert tab.text.locator("a").evaluate_all("(all) => all.map((a) => [a.href, a.rel])") == [
        ["https://a.test/%22onclick=%22alert(1)", "noopener noreferrer"],
        ["https://a.test/leak.png", "noopener noreferrer"],
    ]
    expect(tab.text).to_contain_text(INJECTIONS[0])
    expect(tab.questions).to_contain_text(INJECTIONS[1])
    expect(tab.page.locator(".bubble *, #conversations a *")).to_have_count(0)
    assert [url for url in requested if "leak" in url] == []


def test_code_is_highlighted_and_copied_exactly(tab: Tab) -> None:
    tab.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    code = 'def f():\n\treturn "<b> # no"  # yes'
    tab.exchange("Code?", f"See https://a.test/x_(y)).\n```python\n{code}\n```")
    expect(tab.text.locator("a")).to_have_text("https://a.test/x_(y)")
    expect(tab.text.locator(".keyword")).to_have_text(["def", "return"])
    expect(tab.text.locator(".comment")).to_have_text("# yes")
    tab.button("Copy code").click()
    assert tab.page.evaluate("navigator.clipboard.readText()") == code

    # Over plain HTTP from another machine, there is no clipboard object.
    tab.page.evaluate("() => { navigator.clipboard.writeText = undefined; }")
    tab.button("Copy the message").click()
    assert tab.page.evaluate("navigator.clipboard.readText()") == "Code?"
