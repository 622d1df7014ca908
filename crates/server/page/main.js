// Connects the conversations to their views, and to the address bar.

import { Chat } from "./chat.js";
import { Composer } from "./composer.js";
import { titleOf } from "./conversation.js";
import { byId, setText } from "./dom.js";
import * as format from "./format.js";
import { HistoryList } from "./history.js";
import { ignoreRepeats } from "./input.js";
import { Monitor } from "./monitor.js";
import { Panels } from "./panels.js";
import { onPick, showModels } from "./picker.js";
import { Transcript } from "./transcript.js";

// The engine needs the same cores. After drawing streamed text, the page rests this many times as
// long as that took, so a long block costs a fixed share of the time.
const REST_RATIO = 9;
const SHORTEST_REST_MILLISECONDS = 40;
const LONGEST_REST_MILLISECONDS = 2000;

ignoreRepeats();
const chat = new Chat(({ streamed } = {}) => (streamed ? showAnswerSoon() : showAll()));
const transcript = new Transcript(chat);
const historyList = new HistoryList(chat);
const composer = new Composer(chat);
const monitor = new Monitor(showModel);
const panels = new Panels(() => monitor.noteVisibility());
onPick(() => monitor.poll());

let scheduled = false;
let restUntil = 0;
let wasAnswering = false;

function showModel(status) {
  const isLoaded = status && !status.closed;
  setText(byId("model"), isLoaded ? status.model : "Spillway");
  if (status && showModels(status) !== status.model) {
    composer.allowImages(true);
    return setText(byId("model-facts"), "Loads with the next message");
  }
  if (!isLoaded) return setText(byId("model-facts"), status ? "No model is loaded" : "Offline");
  const { backend, context, reads_images } = status;
  setText(byId("model-facts"), `${backend.toUpperCase()} · ${format.tokens(context)} of context`);
  composer.allowImages(reads_images);
}

function showAnswerSoon() {
  if (scheduled) return;
  scheduled = true;
  const draw = () => {
    scheduled = false;
    const start = performance.now();
    transcript.showAnswer();
    const end = performance.now();
    const rest = Math.max(SHORTEST_REST_MILLISECONDS, (end - start) * REST_RATIO);
    restUntil = end + Math.min(rest, LONGEST_REST_MILLISECONDS);
  };
  setTimeout(() => requestAnimationFrame(draw), restUntil - performance.now());
}

function showAll() {
  const focused = document.activeElement;
  composer.show();
  transcript.show();
  historyList.show();
  composer.rescueFocus(focused);
  // The header must name the model that answers.
  const isAnswering = Boolean(chat.answerIn(chat.current));
  if (isAnswering !== wasAnswering) monitor.poll();
  wasAnswering = isAnswering;
  const started = chat.current.messages.length > 0;
  document.title = started ? `${titleOf(chat.current)} · Spillway` : "Spillway";
  const hash = started ? `#${chat.current.id}` : "";
  if (location.hash !== hash) history.replaceState(null, "", hash || location.pathname);
}

byId("history").addEventListener("click", ({ target }) => {
  if (!target.closest("a")) return;
  panels.closeDrawer();
  if (target.closest("#new-chat")) byId("prompt").focus();
});
addEventListener("hashchange", () => chat.open(location.hash.slice(1)));
chat.open(location.hash.slice(1));
