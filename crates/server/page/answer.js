// One answer on its way from the server into the last message of a conversation.

import { streamChat } from "./api.js";

export class Answer {
  /** Until the first token: {}, { queued } or { prefill }. Then null. */
  progress = {};
  #controller = new AbortController();

  constructor(message) {
    this.message = message;
  }

  stop() {
    this.#controller.abort();
  }

  /** Never fails: the message says how it ended. One that was cut off by a reload has no `finish`. */
  async receive(fields, onChange) {
    const { message } = this;
    const { signal } = this.#controller;
    try {
      for await (const event of streamChat(fields, signal)) {
        if (event.chunk) this.#add(event.chunk);
        else if (this.progress) this.progress = event;
        onChange();
      }
      message.finish ??= "stop";
    } catch (error) {
      message.finish = signal.aborted ? "cancelled" : "error";
      if (!signal.aborted) message.error = error.message;
      this.stop();
    }
  }

  #add({ choices, usage, timings }) {
    const { message } = this;
    const { delta, finish_reason } = choices?.[0] ?? {};
    if (delta?.content) message.content += delta.content;
    if (delta?.reasoning_content) message.reasoning += delta.reasoning_content;
    if (delta?.content || delta?.reasoning_content) this.progress = null;
    if (finish_reason) message.finish = finish_reason;
    if (!usage) return;
    message.stats = {
      promptTokens: usage.prompt_tokens,
      cachedTokens: usage.prompt_tokens_details?.cached_tokens ?? 0,
      answerTokens: usage.completion_tokens,
      prefillRate: timings?.prefill_tokens_per_second,
      decodeRate: timings?.decode_tokens_per_second,
    };
  }
}
