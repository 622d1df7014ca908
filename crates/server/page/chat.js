// What the user can do with conversations. An answer goes on while another conversation is shown.

import { Answer } from "./answer.js";
import {
  branch,
  editPlaces,
  likeliestObstacle,
  messagePlace,
  newConversation,
  requestMessages,
  scopeOf,
  showVersion,
  titleOf,
} from "./conversation.js";
import { announce } from "./dom.js";
import { draftAt, hasOwnDrafts, loadDrafts, moveDrafts, setDraft } from "./drafts.js";
import { dismiss, notify } from "./notice.js";
import { modelFields } from "./picker.js";
import { samplingFields, settings } from "./settings.js";
import * as storage from "./storage.js";
import { Store } from "./store.js";
import { Trash } from "./trash.js";

const question = (content, images) => ({
  role: "user",
  content,
  ...(images?.length && { images }),
});
const emptyAnswer = () => ({ role: "assistant", content: "", reasoning: "" });

export class Chat {
  current = newConversation();
  #answers = new Map();
  #onChange;
  #trash;

  constructor(onChange) {
    this.#onChange = onChange;
    this.store = new Store({
      isBusy: (conversation) => this.#answers.has(conversation),
      onChange: () => {
        this.#trash.refresh();
        this.open(this.current.id);
      },
      onDeleted: (conversation) => this.#followDeletion(conversation),
      onForked: (oldId, { id }) => {
        moveDrafts(oldId, id);
        this.#onChange();
      },
    });
    this.#trash = new Trash(this.store, ({ id }) => this.open(id));
    loadDrafts(scopeOf(this.current));
  }

  answerIn(conversation) {
    return this.#answers.get(conversation);
  }

  /** An unknown id opens a new conversation. */
  open(id) {
    const left = this.current;
    this.current = this.store.get(id) ?? (left.messages.length ? newConversation() : left);
    if (this.current !== left) loadDrafts(scopeOf(this.current));
    this.#onChange();
  }

  /** Sends the draft of the open conversation. */
  send() {
    const conversation = this.current;
    const draft = draftAt(messagePlace(conversation));
    setDraft(messagePlace(conversation));
    const takeBack = this.#undoer(conversation, () => addToDraft(conversation, draft));
    conversation.messages.push(question(draft.text ?? "", draft.images), emptyAnswer());
    this.#answer(conversation, takeBack);
  }

  /** Sends the open edit of a message. */
  edit(index) {
    const conversation = this.current;
    const place = () => editPlaces(conversation)[index];
    const draft = draftAt(place());
    setDraft(place());
    const takeBack = this.#undoer(conversation, () => setDraft(place(), draft));
    branch(conversation, index, question(draft.text, conversation.messages[index].images));
    conversation.messages.push(emptyAnswer());
    this.#answer(conversation, takeBack);
  }

  /** Closes the editor at a place. What was typed in it can be had back. */
  cancelEdit(place, original) {
    const [conversation, draft] = [this.current, draftAt(place)];
    setDraft(place);
    this.#onChange();
    if (draft.text === original) return;
    const run = () => {
      setDraft(place, draft);
      this.open(conversation.id);
    };
    notify("edit", "The edit was discarded.", { label: "Bring it back", run });
  }

  regenerate(index) {
    delete this.current.messages[index - 1]?.leftOut;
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
    this.#abandonAnswer(conversation);
    this.store.remove(conversation);
    this.#trash.add(conversation);
    storage.retry();
    this.open(this.current.id);
  }

  /** Another tab deleted it. What was being typed here stays on the screen, in a new chat. */
  #followDeletion(conversation) {
    const isOpen = conversation === this.current;
    const isInUse = isOpen || this.answerIn(conversation) || hasOwnDrafts(conversation.id);
    const draft = isOpen && draftAt(messagePlace(conversation));
    if (draft) {
      setDraft(messagePlace(conversation));
      addToDraft(newConversation(), draft);
    }
    this.#abandonAnswer(conversation);
    if (isInUse) this.#trash.add(conversation, { byOtherTab: true });
    this.open(this.current.id);
  }

  #abandonAnswer(conversation) {
    this.answerIn(conversation)?.stop();
    this.#answers.delete(conversation);
  }

  /** Gives a function that puts the conversation back as it is now, and the draft with it. */
  #undoer(conversation, restoreDraft) {
    const before = { updated: conversation.updated, messages: [...conversation.messages] };
    return () => {
      const title = titleOf(conversation);
      const typedSince = before.messages.length === 0 && draftAt(messagePlace(conversation));
      if (typedSince) setDraft(messagePlace(conversation));
      Object.assign(conversation, before);
      if (conversation.messages.length) this.store.save(conversation);
      else this.store.remove(conversation);
      restoreDraft();
      if (typedSince) addToDraft(conversation, typedSince, { atEnd: true });
      storage.retry();
      return conversation === this.current ? "Your message" : `Your message in “${title}”`;
    };
  }

  /** A message that the server refuses is taken back, or it would spoil every later request. */
  async #answer(conversation, takeBack) {
    const answer = new Answer(conversation.messages.at(-1));
    this.#answers.set(conversation, answer);
    conversation.updated = Date.now();
    dismiss("refused");
    announce("Answering.");
    this.store.save(conversation);
    this.#onChange();

    const isKept = () => this.answerIn(conversation) === answer;
    const ask = () => {
      const messages = requestMessages(conversation, settings.system);
      return answer.receive({ messages, ...modelFields(), ...samplingFields() }, () => {
        if (isKept() && !answer.progress) this.store.saveSoon(conversation);
        this.#onChange({ streamed: true });
      });
    };
    await ask();
    // The cause may be an earlier message, which was stopped or cut off before its own refusal.
    const leftOut = [];
    for (let obstacle; answer.isRefused && (obstacle = likeliestObstacle(conversation));) {
      obstacle.leftOut = true;
      leftOut.push(obstacle);
      await ask();
    }
    if (answer.isRefused) for (const message of leftOut) delete message.leftOut;

    if (!isKept()) return;
    this.#answers.delete(conversation);
    const { error } = answer.message;
    if (answer.isRefused && takeBack) {
      notify("refused", `${takeBack()} was refused, and is back in its box. ${error}`);
    } else {
      this.store.save(conversation);
      announce(error ?? "The answer has ended.");
    }
    this.#onChange();
  }
}

/** Puts text and images in a conversation's message box, beside what is there. */
function addToDraft(conversation, draft, { atEnd = false } = {}) {
  const place = messagePlace(conversation);
  const parts = atEnd ? [draftAt(place), draft] : [draft, draftAt(place)];
  const texts = parts.map((part) => part?.text).filter(Boolean);
  setDraft(place, {
    text: texts.join("\n\n"),
    images: parts.flatMap((part) => part?.images ?? []),
  });
}
