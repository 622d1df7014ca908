// The user's settings, and the dialog that changes them. All tabs share them.

import { byId } from "./dom.js";
import { notify } from "./notice.js";

const STORAGE_KEY = "spillway.settings";
const VERSION = 1;
// An empty value leaves the choice to the model, or for the theme, to the system.
const DEFAULTS = { system: "", temperature: "", reasoning: "", theme: "" };
const MODEL_FIELDS = ["system", "temperature", "reasoning"];

const form = byId("settings-form");
const systemIsDark = matchMedia("(prefers-color-scheme: dark)");

export const settings = { ...DEFAULTS };

/** The fields that the settings add to a request. */
export function samplingFields() {
  return {
    temperature: settings.temperature === "" ? undefined : Number(settings.temperature),
    reasoning_effort: settings.reasoning || undefined,
  };
}

function load() {
  try {
    const stored = JSON.parse(localStorage.getItem(STORAGE_KEY));
    for (const [name, initial] of Object.entries(DEFAULTS)) {
      settings[name] = stored?.version === VERSION ? String(stored[name] ?? initial) : initial;
    }
  } catch {
    // Storage is blocked, which the history reports, or the record is damaged. The defaults do.
  }
  applyTheme();
}

function change(values) {
  Object.assign(settings, values);
  applyTheme();
  try {
    localStorage.setItem(STORAGE_KEY, JSON.stringify({ version: VERSION, ...settings }));
  } catch {
    notify("settings", "The browser could not save the settings. They last until this tab closes.");
  }
}

const systemTheme = () => (systemIsDark.matches ? "dark" : "light");

function applyTheme() {
  const theme = settings.theme || systemTheme();
  document.documentElement.dataset.theme = theme;
  byId("theme").setAttribute("aria-pressed", theme === "dark");
}

// Switching back to the system's theme goes back to following it.
byId("theme").addEventListener("click", () => {
  const other = document.documentElement.dataset.theme === "dark" ? "light" : "dark";
  change({ theme: other === systemTheme() ? "" : other });
});
byId("open-settings").addEventListener("click", () => {
  for (const name of MODEL_FIELDS) form.elements[name].value = settings[name];
  byId("settings-dialog").showModal();
});
byId("settings-cancel").addEventListener("click", () => byId("settings-dialog").close());
form.addEventListener("submit", () => {
  change(Object.fromEntries(MODEL_FIELDS.map((name) => [name, form.elements[name].value])));
});
systemIsDark.addEventListener("change", applyTheme);
addEventListener("storage", ({ key }) => key === STORAGE_KEY && load());
load();
