// The box in which a message is written, with its images and its button to send or stop.

import { messagePlace } from "./conversation.js";
import { byId } from "./dom.js";
import { draftAt, setDraft } from "./drafts.js";
import { isComposing, TextBox } from "./input.js";
import { dismiss, notify } from "./notice.js";
import { readPicture, showPictures } from "./pictures.js";

const TEXT_ONLY = "This model does not read images.";

export class Composer {
  #chat;
  #prompt = byId("prompt");
  #box;
  #shownImages = [];
  /** Settles when the images that were chosen have been read. Null if they all have. */
  #reading = null;

  constructor(chat) {
    this.#chat = chat;
    this.#box = new TextBox(this.#prompt, (text) => this.#change(chat.current, { text }));
    this.#prompt.form.addEventListener("submit", async (event) => {
      event.preventDefault();
      const conversation = chat.current;
      while (this.#reading) await this.#reading;
      if (conversation !== chat.current || chat.answerIn(conversation)) return;
      if (!isBlank(draftOf(conversation))) chat.send();
    });
    this.#acceptImages();
    byId("stop").addEventListener("click", () => chat.stop());
    byId("skip").addEventListener("click", () => this.#prompt.focus());
    addEventListener("keydown", (event) => {
      // Escape closes a dialog or a drawer first.
      const isCovered = byId("chat").inert || document.querySelector("dialog[open]");
      if (event.key === "Escape" && !isComposing(event) && !isCovered) chat.stop();
    });
  }

  show() {
    const conversation = this.#chat.current;
    const answering = Boolean(this.#chat.answerIn(conversation));
    const draft = draftOf(conversation);
    byId("send").hidden = answering;
    byId("stop").hidden = !answering;
    byId("send").setAttribute("aria-disabled", isBlank(draft));
    this.#box.show(draft.text);
    this.#showImages(draft.images);
  }

  /** Takes the focus from a control that has just been hidden, disabled or removed. */
  rescueFocus(focused) {
    if (focused.disabled || !focused.isConnected || focused.closest("[hidden]"))
      this.#prompt.focus();
  }

  allowImages(allowed) {
    byId("attach").hidden = !allowed;
  }

  #change(conversation, change) {
    const draft = { ...draftOf(conversation), ...change };
    setDraft(messagePlace(conversation), draft.text || draft.images.length ? draft : undefined);
    this.show();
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
    // Anywhere in the window, or the browser would leave the page to show the file.
    for (const name of ["dragover", "drop"]) {
      addEventListener(name, (event) => {
        if (!event.dataTransfer.types.includes("Files")) return;
        event.preventDefault();
        if (name === "drop") this.#attach([...event.dataTransfer.files]);
      });
    }
  }

  #attach(files) {
    dismiss("images");
    if (files.length && byId("attach").hidden) return notify("images", TEXT_ONLY);
    const conversation = this.#chat.current;
    const reading = Promise.resolve(this.#reading).then(async () => {
      for (const file of files) {
        try {
          const image = await readPicture(file);
          this.#change(conversation, { images: [...draftOf(conversation).images, image] });
        } catch {
          const fix = /\.hei[cf]$/i.test(file.name) ? " It is HEIC: export it as JPEG." : "";
          notify("images", `${file.name} is not an image that this browser can read.${fix}`);
        }
      }
      if (this.#reading === reading) this.#reading = null;
    });
    this.#reading = reading;
  }

  #showImages(images) {
    if (images === this.#shownImages) return;
    this.#shownImages = images;
    showPictures(byId("attached"), images, (index) => {
      this.#change(this.#chat.current, { images: images.toSpliced(index, 1) });
      this.#prompt.focus();
    });
  }
}

const draftOf = (conversation) => ({
  text: "",
  images: [],
  ...draftAt(messagePlace(conversation)),
});
const isBlank = ({ text, images }) => !text.trim() && images.length === 0;
