// The views of a user's message and of an answer. `show` may be called for every token.

import { copyText, fitHeight, instantiate, isComposing, setText, submitOnEnter } from "./dom.js";
import * as format from "./format.js";
import { MarkdownView } from "./markdown/view.js";
import { showPictures } from "./pictures.js";

const ENDINGS = new Map([
  [undefined, "Unfinished"],
  ["cancelled", "Stopped"],
  ["length", "Cut short: the context is full"],
]);

class MessageView {
  constructor(template, chat, index) {
    this.parts = instantiate(template);
    this.versions = instantiate("versions-template");
    this.parts.actions.prepend(this.versions.root);
    this.parts.copy.addEventListener("click", () =>
      copyText(this.message.content, this.parts.copy),
    );
    // The buttons wrap around, so that neither is ever disabled under the focus.
    const turn = (step) => () => {
      const { versions } = this.message;
      chat.showVersion(index, (versions.indexOf(null) + step + versions.length) % versions.length);
    };
    this.versions.previous.addEventListener("click", turn(-1));
    this.versions.next.addEventListener("click", turn(1));
  }

  /** `answer` is the one that the conversation is receiving, if any. */
  show(message, answer) {
    this.message = message;
    const { versions = [null] } = message;
    this.versions.root.hidden = versions.length < 2;
    this.versions.previous.disabled = this.versions.next.disabled = Boolean(answer);
    setText(this.versions.position, `${versions.indexOf(null) + 1} / ${versions.length}`);
  }
}

export class UserView extends MessageView {
  constructor(chat, index) {
    super("user-template", chat, index);
    const { edit, editor, draft, cancel } = this.parts;
    submitOnEnter(draft);
    draft.addEventListener("input", () => fitHeight(draft));
    edit.addEventListener("click", () => this.#setEditing(true));
    cancel.addEventListener("click", () => this.#setEditing(false));
    editor.addEventListener("keydown", (event) => {
      if (event.key !== "Escape" || isComposing(event)) return;
      event.stopPropagation();
      this.#setEditing(false);
    });
    editor.addEventListener("submit", (event) => {
      event.preventDefault();
      if (!(draft.value.trim() || this.message.images) || chat.answerIn(chat.current)) return;
      this.#setEditing(false);
      chat.edit(index, draft.value);
    });
  }

  show(message, answer) {
    if (message !== this.message) showPictures(this.parts.pictures, message.images ?? []);
    super.show(message, answer);
    setText(this.parts.text, message.content);
    this.parts.edit.disabled = this.parts.send.disabled = Boolean(answer);
  }

  #setEditing(editing) {
    const { text, actions, editor, draft, edit } = this.parts;
    text.hidden = actions.hidden = editing;
    editor.hidden = !editing;
    if (!editing) return edit.focus();
    draft.value = this.message.content;
    fitHeight(draft);
    draft.focus();
  }
}

export class AnswerView extends MessageView {
  #text;
  #reasoning;

  constructor(chat, index) {
    super("answer-template", chat, index);
    this.#text = new MarkdownView(this.parts.text);
    this.#reasoning = new MarkdownView(this.parts.thoughts);
    this.parts.reasoning.addEventListener("toggle", () => this.#showReasoning());
    for (const button of [this.parts.regenerate, this.parts.retry]) {
      button.addEventListener("click", () => chat.regenerate(index));
    }
  }

  show(message, answer) {
    super.show(message, answer);
    const { root, reasoning, summary, glimpse, failure, error, retry, actions, regenerate, stats } =
      this.parts;
    const live = answer?.message === message;
    const thinking = live && !message.content;
    root.setAttribute("aria-busy", live);
    this.#showProgress(live && answer.progress);

    reasoning.hidden = !message.reasoning?.trim();
    setText(summary, thinking ? "Thinking" : "Reasoning");
    setText(glimpse, thinking ? lastLine(message.reasoning) : "");
    this.#showReasoning();
    this.#text.show(message.content);

    failure.hidden = !message.error;
    setText(error, message.error ?? "");
    actions.hidden = live;
    this.parts.copy.hidden = !message.content;
    regenerate.hidden = Boolean(message.error);
    regenerate.disabled = retry.disabled = Boolean(answer);
    setText(
      stats,
      [ENDINGS.get(message.finish), ...figures(message.stats)].filter(Boolean).join(" · "),
    );
  }

  #showReasoning() {
    if (this.parts.reasoning.open) this.#reasoning.show(this.message.reasoning ?? "");
  }

  #showProgress(progress) {
    const { waiting, stage, bar } = this.parts;
    waiting.hidden = !progress;
    if (!progress) return;
    const { queued, prefill } = progress;
    bar.hidden = !prefill;
    if (!prefill) return setText(stage, queued ? "Waiting in the queue" : "Starting");
    bar.max = prefill.total;
    bar.value = prefill.done;
    setText(
      stage,
      `Reading the prompt: ${format.count(prefill.done)} of ${format.tokens(prefill.total)}`,
    );
  }
}

function lastLine(text) {
  return text.slice(-400).trimEnd().split("\n").at(-1);
}

function figures(stats) {
  if (!stats) return [];
  const { answerTokens, decodeRate, promptTokens, cachedTokens, prefillRate } = stats;
  const speed = (rate) => (rate > 0 ? ` at ${format.rate(rate)}/s` : "");
  return [
    format.tokens(answerTokens) + speed(decodeRate),
    `${format.count(promptTokens - cachedTokens)} read${speed(prefillRate)}`,
    `${format.count(cachedTokens)} cached`,
  ];
}
