// The choice of model, on a server that can load more than one.

import { byId } from "./dom.js";

const select = byId("model-picker");
let listed = "";
// Until the user picks, requests name no model, so they never undo another client's change.
let picked;

/** The fields that the choice adds to a request. */
export const modelFields = () => ({ model: picked });

/** Returns the name of the model that the next message goes to. */
export function showModels({ model, models = [] }) {
  if (!models.includes(picked)) picked = undefined;
  const names = models.toSorted();
  // Replacing the options would close the list under the pointer.
  if (listed !== JSON.stringify(names))
    select.replaceChildren(...names.map((name) => new Option(name, name)));
  listed = JSON.stringify(names);
  select.hidden = names.length < 2;
  const next = picked ?? model;
  if (select.value !== next) select.value = next;
  return next;
}

export function onPick(listener) {
  select.addEventListener("change", () => {
    picked = select.value;
    listener();
  });
}
