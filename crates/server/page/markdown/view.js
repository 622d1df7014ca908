// Shows a text that grows. Blocks that can no longer change are parsed once.

import { copyText } from "../dom.js";
import { parseBlocks } from "./blocks.js";
import { patch } from "./tree.js";

export class MarkdownView {
  #element;
  #text = "";
  #settledLength = 0;
  #lastSettled = null;
  #openTrees = [];

  constructor(element) {
    this.#element = element;
    element.addEventListener("click", ({ target }) => {
      const button = target.closest("figcaption button");
      if (button) copyText(button.closest("figure").querySelector("code").textContent, button);
    });
  }

  show(text) {
    if (text === this.#text) return;
    if (!text.startsWith(this.#text)) this.#clear();
    this.#text = text;

    const lines = text.slice(this.#settledLength).split("\n");
    const blocks = parseBlocks(lines.map((line) => line.replace(/\r$/, "")));
    const trees = blocks.map((block) => block.tree);
    patch(this.#element, this.#firstOpen(), this.#openTrees, trees);

    // Two whole lines decide that a block starts, and with that, that those before it have ended.
    const settled = Math.max(
      0,
      blocks.findLastIndex((block) => block.start + 2 < lines.length),
    );
    for (let count = 0; count < settled; count++) this.#lastSettled = this.#firstOpen();
    for (const line of lines.slice(0, settled && blocks[settled].start)) {
      this.#settledLength += line.length + 1;
    }
    this.#openTrees = trees.slice(settled);
  }

  #firstOpen() {
    return this.#lastSettled ? this.#lastSettled.nextSibling : this.#element.firstChild;
  }

  #clear() {
    this.#element.replaceChildren();
    this.#settledLength = 0;
    this.#lastSettled = null;
    this.#openTrees = [];
  }
}
