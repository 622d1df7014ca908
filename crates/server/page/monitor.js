// The engine panel: memory, speed and the expert cache. It polls only while it can be seen.

import { fetchStatus } from "./api.js";
import { drawHeatMap, drawTrend } from "./charts.js";
import { byId, setText } from "./dom.js";
import * as format from "./format.js";

const POLL_MILLISECONDS = 1000;
const TREND_SAMPLES = 60;

const write = (id, text) => setText(byId(id), text);
const isVisible = () => !document.hidden && !byId("engine").hidden;

export class Monitor {
  #onStatus;
  #polling = false;
  #started = false;
  #previous = null;
  #trend = new Array(TREND_SAMPLES).fill(0);

  constructor(onStatus) {
    this.#onStatus = onStatus;
    document.addEventListener("visibilitychange", () => this.wake());
  }

  /** The first request is made even if the panel is closed, for the model's name and the key. */
  async wake() {
    if (this.#polling) return;
    this.#polling = true;
    while (!this.#started || isVisible()) {
      await this.#poll();
      await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
    }
    this.#polling = false;
    this.#previous = null;
  }

  async #poll() {
    const mayAsk = !this.#started;
    this.#started = true;
    try {
      const status = await fetchStatus({ mayAsk });
      this.#onStatus(status);
      showActivity(status);
      showMemory(status);
      showExperts(status);
      this.#showRates({ ...status, seconds: performance.now() / 1000 });
    } catch (error) {
      this.#previous = null;
      byId("engine").dataset.state = "offline";
      write("activity", "Offline");
      write("engine-error", error.message);
    }
  }

  // The server gives totals. A rate covers the time since the last poll and stays while the engine
  // is idle; the first covers the server's whole life.
  #showRates(status) {
    const previous = this.#previous;
    const gain = (name) => status[name] - (previous?.[name] ?? 0);
    const show = (id, part, whole, style) =>
      part >= 0 && whole > 0 && write(id, style(part / whole));
    const generated = gain("generated_tokens");
    const read = gain("prompt_tokens") - gain("cached_tokens");
    if (generated > 0) show("decode-rate", generated, gain("decode_seconds"), format.rate);
    if (read > 0) show("prefill-rate", read, gain("prefill_seconds"), format.rate);
    show(
      "hit-rate",
      gain("expert_hits"),
      gain("expert_hits") + gain("expert_misses"),
      format.percent,
    );
    show("reuse", status.cached_tokens, status.prompt_tokens, format.percent);
    if (previous) {
      show(
        "disk-rate",
        gain("disk_bytes_read"),
        gain("seconds"),
        (rate) => `${format.bytes(rate)}/s`,
      );
      this.#trend = [...this.#trend.slice(1), Math.max(0, generated) / gain("seconds")];
    }
    drawTrend(byId("trend"), this.#trend);
    this.#previous = status;
  }
}

function showActivity({ running, queued }) {
  const work = [running && `${running} running`, queued && `${queued} queued`].filter(Boolean);
  byId("engine").dataset.state = work.length ? "busy" : "idle";
  write("activity", work.join(", ") || "Idle");
  write("engine-error", "");
}

function showMemory(status) {
  const shares = {
    dense: status.dense_bytes,
    experts: status.expert_cache_bytes,
    conversations: status.conversation_bytes,
  };
  // What is on a card is not part of the host's budget.
  const placed = shares.dense + shares.experts + shares.conversations;
  shares.other = status.on_gpu ? 0 : Math.max(0, status.memory_bytes - placed);
  for (const [name, bytes] of Object.entries(shares)) {
    write(`${name}-bytes`, format.bytes(bytes));
    const segment = byId("shares").querySelector(`.${name}`);
    segment.hidden = bytes === 0;
    segment.style.flexGrow = bytes / (placed + shares.other);
  }
  byId("on-gpu").hidden = !status.on_gpu;
  byId("other-bytes").parentElement.hidden = status.on_gpu;
  write("resident", format.bytes(status.resident_bytes));
  write("budget", `in use, of ${format.bytes(status.memory_bytes)}`);
}

function showExperts({ layers, experts, cached_experts, expert_heat }) {
  const held = `${format.count(cached_experts)} of ${format.count(experts)}`;
  const shape = `${layers} layers × ${format.count(experts / layers)} experts`;
  write("cached-experts", held);
  write("map-shape", shape);
  byId("heat-map").setAttribute("aria-label", `Map of ${shape}: ${held} are in memory`);
  drawHeatMap(byId("heat-map"), expert_heat, layers);
}
