// What the user can do with conversations. An answer goes on while another conversation is shown.

import { Answer } from "./answer.js";
import { branch, newConversation, requestMessages, showVersion } from "./conversation.js";
import { announce } from "./dom.js";
import { dismiss, notify } from "./notice.js";
import { samplingFields, settings } from "./settings.js";
import { Store } from "./store.js";

// The most of an answer that a crash of the browser can lose.
const SAVE_MILLISECONDS = 3000;

const question = (content, images) => ({ role: "user", content, ...(images?.length && { images }) });
const emptyAnswer = () => ({ role: "assistant", content: "", reasoning: "" });

export class Chat {
  current = newConversation();
  model = "spillway";
  #answers = new Map();
  #onChange;

  constructor(onChange) {
    this.#onChange = onChange;
    this.store = new Store({
      isBusy: (conversation) => this.#answers.has(conversation),
      onChange: () => this.open(this.current.id),
    });
    addEventListener("pagehide", () => {
      for (const conversation of this.#answers.keys()) this.store.save(conversation);
    });
  }

  answerIn(conversation) {
    return this.#answers.get(conversation);
  }

  /** An unknown id opens a new conversation. */
  open(id) {
    const blank = this.current.messages.length ? newConversation() : this.current;
    this.current = this.store.get(id) ?? blank;
    this.#onChange();
  }

  send(content, images) {
    this.current.messages.push(question(content, images), emptyAnswer());
    this.#answer(this.current);
  }

  edit(index, content) {
    branch(this.current, index, question(content, this.current.messages[index].images));
    this.current.messages.push(emptyAnswer());
    this.#answer(this.current);
  }

  regenerate(index) {
    branch(this.current, index, emptyAnswer());
    this.#answer(this.current);
  }

  showVersion(index, version) {
    showVersion(this.current, index, version);
    this.store.save(this.current);
    this.#onChange();
  }

  stop() {
    this.answerIn(this.current)?.stop();
  }

  remove(conversation) {
    this.answerIn(conversation)?.stop();
    this.#answers.delete(conversation);
    this.store.remove(conversation);
    this.open(this.current.id);
    const undo = () => {
      this.store.save(conversation);
      this.open(conversation.id);
    };
    notify("deleted", "The conversation was deleted.", { label: "Undo", run: undo });
  }

  async #answer(conversation) {
    const answer = new Answer(conversation.messages.at(-1));
    const messages = requestMessages(conversation, settings.system);
    this.#answers.set(conversation, answer);
    conversation.updated = Date.now();
    this.store.save(conversation);
    this.#onChange();
    dismiss("deleted");
    announce("Answering.");

    let savedAt = performance.now();
    const isKept = () => this.answerIn(conversation) === answer;
    await answer.receive({ model: this.model, messages, ...samplingFields() }, () => {
      if (isKept() && !answer.progress && performance.now() - savedAt > SAVE_MILLISECONDS) {
        savedAt = performance.now();
        this.store.save(conversation);
      }
      this.#onChange({ streamed: true });
    });

    if (!isKept()) return;
    this.#answers.delete(conversation);
    this.store.save(conversation);
    this.#onChange();
    announce(answer.message.error ?? "The answer has ended.");
  }
}
