// Conversations in the browser's storage. Each has a key of its own, so tabs that work on
// different ones cannot overwrite each other, and a revision, for tabs that work on the same one.

import { areMessages, randomId } from "./conversation.js";
import { dismiss, notify } from "./notice.js";

const PREFIX = "spillway.conversation.";
const VERSION = 1;

const FULL =
  "The browser's storage is full, so this conversation is not being saved. Delete older ones to " +
  "make room.";
const BLOCKED =
  "The browser does not let this page store anything, so conversations are not saved.";
const FORKED = "Another tab changed this conversation too. Both are now in the history.";

export class Store {
  #conversations = new Map();
  #unsaved = new Set();

  /** `isBusy` tells whether a conversation is being written; `onChange` reports another tab's work. */
  constructor({ isBusy, onChange }) {
    this.#loadAll();
    addEventListener("storage", ({ key }) => {
      if (key !== null && !key.startsWith(PREFIX)) return;
      // A null key means that everything was cleared.
      for (const id of key ? [key.slice(PREFIX.length)] : [...this.#conversations.keys()]) {
        const own = this.get(id);
        if (!isBusy(own) && !this.#unsaved.has(own)) this.#load(id);
      }
      onChange();
    });
  }

  get(id) {
    return this.#conversations.get(id);
  }

  newestFirst() {
    return [...this.#conversations.values()].sort((one, other) => other.updated - one.updated);
  }

  save(conversation) {
    this.#conversations.set(conversation.id, conversation);
    try {
      const stored = localStorage.getItem(PREFIX + conversation.id);
      if (stored !== null && parse(stored)?.revision !== conversation.revision)
        this.#fork(conversation);
      const { id, updated, messages } = conversation;
      const revision = randomId();
      localStorage.setItem(
        PREFIX + id,
        JSON.stringify({ version: VERSION, revision, updated, messages }),
      );
      conversation.revision = revision;
      this.#markSaved(conversation);
    } catch (error) {
      this.#unsaved.add(conversation);
      notify("storage", error.name === "QuotaExceededError" ? FULL : BLOCKED);
    }
  }

  remove(conversation) {
    this.#conversations.delete(conversation.id);
    if (conversation.revision) localStorage.removeItem(PREFIX + conversation.id);
    this.#markSaved(conversation);
    for (const waiting of [...this.#unsaved]) this.save(waiting);
  }

  #markSaved(conversation) {
    if (this.#unsaved.delete(conversation) && this.#unsaved.size === 0) dismiss("storage");
  }

  /** Leaves the id to the other tab's conversation, and goes on under a new one. */
  #fork(conversation) {
    this.#conversations.delete(conversation.id);
    this.#load(conversation.id);
    conversation.id = randomId();
    this.#conversations.set(conversation.id, conversation);
    notify("fork", FORKED);
  }

  #load(id) {
    const record = parse(localStorage.getItem(PREFIX + id));
    if (!record) this.#conversations.delete(id);
    else this.#conversations.set(id, Object.assign(this.get(id) ?? { id }, record));
    return Boolean(record);
  }

  #loadAll() {
    try {
      const keys = Object.keys(localStorage).filter((key) => key.startsWith(PREFIX));
      const unread = keys.filter((key) => !this.#load(key.slice(PREFIX.length))).length;
      if (unread === 0) return;
      const reason = "Saved conversations that are damaged, or from a newer Spillway";
      notify("unread", `${reason}: ${unread}. They are not shown, and were left as they are.`);
    } catch {
      notify("storage", BLOCKED);
    }
  }
}

function parse(text) {
  try {
    const { version, revision, updated, messages } = JSON.parse(text);
    return version === VERSION && areMessages(messages) ? { revision, updated, messages } : null;
  } catch {
    return null;
  }
}
