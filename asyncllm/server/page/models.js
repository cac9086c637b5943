// The choice of a model or adapter, and the request for an API key, without which the server does not list them.

import { listModels, setKey } from "./api.js";
import { byId } from "./dom.js";
import { load } from "./storage.js";

const [select, form, key] = ["model", "key-form", "key"].map(byId);
let models = [];

/** Until the list has come, it is the choice from before a reload. Empty stands for the server's own model. */
export const chosenModel = () => select.value || (load("model") ?? "");
export const contextTokens = () => models.find(({ id }) => id === select.value)?.max_model_len;

export function askForKey(words = "This server needs an API key") {
  byId("key-label").textContent = words;
  form.hidden = false;
  key.select();
  key.focus();
}

/** Returns the kind of the failure, if there was one. */
async function showModels() {
  try {
    models = await listModels();
  } catch (error) {
    return error.kind ?? "other";
  }
  // Replacing the options closes the list if it is open, so they are replaced only if they have changed.
  if (String(models.map(({ id }) => id)) !== String([...select.options].map(({ value }) => value))) {
    const chosen = chosenModel();
    const option = ({ id, parent }) => new Option(parent ? `${id} (adapter)` : id, id, false, id === chosen);
    select.replaceChildren(...models.map(option));
  }
  select.hidden = false;
  form.hidden = true;
}

export async function refreshModels() {
  if ((await showModels()) === "key" && form.hidden) askForKey();
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  setKey(key.value.trim());
  const failed = await showModels();
  if (failed) return askForKey(failed === "key" ? "That key was refused" : "The server did not answer. Try again");
  key.value = "";
  document.dispatchEvent(new Event("key-accepted"));
});
select.addEventListener("focus", refreshModels); // adapters may have been loaded or unloaded
document.addEventListener("server-back", refreshModels); // it may have another model now, or another key
refreshModels();
