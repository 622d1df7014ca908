// The API key. It is kept for this tab only, so that it does not stay on the disk.

import { byId } from "./dom.js";

const STORAGE_KEY = "spillway.key";
const dialog = byId("key-dialog");
const field = byId("key");

let key = "";
let asking = null;
try {
  key = sessionStorage.getItem(STORAGE_KEY) ?? "";
} catch {
  // With storage blocked, the key is asked for again after a reload.
}

export function authorization() {
  return key ? { Authorization: `Bearer ${key}` } : {};
}

/** Resolves to whether a key was entered. Callers at the same time share one dialog. */
export function askForKey() {
  asking ??= new Promise((resolve) => {
    byId("key-refused").hidden = !key;
    field.value = "";
    dialog.returnValue = "";
    dialog.showModal();
    dialog.onclose = () => {
      asking = null;
      if (dialog.returnValue) keep(field.value.trim());
      resolve(Boolean(dialog.returnValue));
    };
  });
  return asking;
}

function keep(entered) {
  key = entered;
  try {
    sessionStorage.setItem(STORAGE_KEY, key);
  } catch {
    // As above.
  }
}

byId("key-cancel").addEventListener("click", () => dialog.close());
