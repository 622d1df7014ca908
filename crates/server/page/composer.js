// The box in which a message is written, with its images and its button to send or stop.

import { byId, fitHeight, isComposing, submitOnEnter } from "./dom.js";
import { dismiss, notify } from "./notice.js";
import { readPicture, showPictures } from "./pictures.js";

const TEXT_ONLY = "This model does not read images.";

export class Composer {
  #chat;
  #prompt = byId("prompt");
  #images = [];

  constructor(chat) {
    this.#chat = chat;
    const prompt = this.#prompt;
    submitOnEnter(prompt);
    prompt.addEventListener("input", () => this.#showDraft());
    prompt.form.addEventListener("submit", (event) => {
      event.preventDefault();
      const content = prompt.value;
      if (this.#isEmpty() || chat.answerIn(chat.current)) return;
      prompt.value = "";
      chat.send(content, this.#images.splice(0));
      this.#showImages();
    });
    this.#acceptImages();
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

  allowImages(allowed) {
    byId("attach").hidden = !allowed;
  }

  #acceptImages() {
    const chooser = byId("files");
    byId("attach").addEventListener("click", () => chooser.click());
    chooser.addEventListener("change", () => {
      this.#attach([...chooser.files]);
      chooser.value = "";
    });
    this.#prompt.addEventListener("paste", ({ clipboardData }) => {
      // An office program offers a picture of the text that was copied, too.
      if (!clipboardData.types.includes("text/plain")) this.#attach([...clipboardData.files]);
    });
    for (const name of ["dragover", "drop"]) {
      byId("chat").addEventListener(name, (event) => {
        if (!event.dataTransfer.types.includes("Files")) return;
        event.preventDefault();
        if (name === "drop") this.#attach([...event.dataTransfer.files]);
      });
    }
  }

  async #attach(files) {
    dismiss("images");
    for (const file of files) {
      if (byId("attach").hidden) return notify("images", TEXT_ONLY);
      try {
        this.#images.push(await readPicture(file));
      } catch {
        notify("images", `${file.name} is not an image that this browser can read.`);
      }
      this.#showImages();
    }
  }

  #showImages() {
    showPictures(byId("attached"), this.#images, (index) => {
      this.#images.splice(index, 1);
      this.#showImages();
      this.#prompt.focus();
    });
    this.#showDraft();
  }

  #isEmpty() {
    return !this.#prompt.value.trim() && this.#images.length === 0;
  }

  #showDraft() {
    fitHeight(this.#prompt);
    byId("send").setAttribute("aria-disabled", this.#isEmpty());
  }
}
