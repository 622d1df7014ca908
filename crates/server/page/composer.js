// The box in which a message is written, with its button to send or stop.

import { byId, fitHeight, isComposing, submitOnEnter } from "./dom.js";

export class Composer {
  #chat;
  #prompt = byId("prompt");

  constructor(chat) {
    this.#chat = chat;
    const prompt = this.#prompt;
    submitOnEnter(prompt);
    prompt.addEventListener("input", () => this.#showDraft());
    prompt.form.addEventListener("submit", (event) => {
      event.preventDefault();
      const content = prompt.value;
      if (!content.trim() || chat.answerIn(chat.current)) return;
      prompt.value = "";
      this.#showDraft();
      chat.send(content);
    });
    byId("stop").addEventListener("click", () => chat.stop());
    byId("skip").addEventListener("click", () => prompt.focus());
    byId("chat").addEventListener("keydown", (event) => {
      if (event.key === "Escape" && !isComposing(event)) chat.stop();
    });
    this.#showDraft();
  }

  show() {
    const answering = Boolean(this.#chat.answerIn(this.#chat.current));
    byId("send").hidden = answering;
    byId("stop").hidden = !answering;
  }

  /** Takes the focus from a control that has just been hidden, disabled or removed. */
  rescueFocus(focused) {
    if (focused.disabled || !focused.isConnected || focused.closest("[hidden]"))
      this.#prompt.focus();
  }

  #showDraft() {
    fitHeight(this.#prompt);
    byId("send").setAttribute("aria-disabled", !this.#prompt.value.trim());
  }
}
