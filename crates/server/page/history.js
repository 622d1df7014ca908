// The list of conversations. Rows are kept between updates, so that the focus stays where it is.

import { titleOf } from "./conversation.js";
import { byId, instantiate, setText } from "./dom.js";

export class HistoryList {
  #chat;
  #list = byId("conversations");
  #rows = new Map();

  constructor(chat) {
    this.#chat = chat;
  }

  show() {
    const conversations = new Set(this.#chat.store.newestFirst());
    for (const [conversation, row] of this.#rows) {
      if (conversations.has(conversation)) continue;
      this.#rows.delete(conversation);
      row.root.remove();
    }
    let next = this.#list.firstElementChild;
    for (const conversation of conversations) {
      const { root, link, remove } = this.#rows.get(conversation) ?? this.#add(conversation);
      const title = titleOf(conversation);
      setText(link, title);
      link.href = `#${conversation.id}`;
      link.setAttribute("aria-current", conversation === this.#chat.current);
      remove.setAttribute("aria-label", `Delete: ${title}`);
      root.classList.toggle("answering", Boolean(this.#chat.answerIn(conversation)));
      if (root === next) next = root.nextElementSibling;
      else this.#list.insertBefore(root, next);
    }
    byId("no-conversations").hidden = conversations.size > 0;
  }

  #add(conversation) {
    const row = instantiate("conversation-template");
    row.remove.addEventListener("click", () => {
      const neighbour = row.root.nextElementSibling ?? row.root.previousElementSibling;
      (neighbour?.querySelector("a") ?? byId("new-chat")).focus();
      this.#chat.remove(conversation);
    });
    this.#rows.set(conversation, row);
    return row;
  }
}
