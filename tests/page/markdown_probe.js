// Gives the tests the page's Markdown view, outside any conversation.
async () => {
  const { MarkdownView } = await import("/page/markdown/view.js");

  window.render = (...steps) => {
    const element = document.createElement("div");
    const view = new MarkdownView(element);
    for (const text of steps) view.show(text);
    return element;
  };

  window.randomTexts = (pieces, count, length) => {
    let state = 1;
    const pick = () => pieces[(state = (state * 48271) % 2147483647) % pieces.length];
    return Array.from({ length: count }, () => Array.from({ length }, pick).join(""));
  };
}
