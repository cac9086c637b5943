// Stores the chat for a reload, and says so if a part of it does not fit. Otherwise the reader could go on asking
// about a document that the model no longer gets.

import { byId } from "./dom.js";
import { load, save } from "./storage.js";

const WORDS = { turns: "the conversation", system: "the document", draft: "the unsent question" };
const inWords = (names) => names.map((name) => WORDS[name]).join(" and ");

let lost = (load("filled") ?? []).filter((name) => load(name) === null);

/** Returns whether a reload would lose nothing. */
export function keepOverReload(parts) {
  const filled = Object.keys(WORDS).filter((name) => parts[name].length);
  const atRisk = save({ filled, ...parts }).filter((name) => filled.includes(name));
  lost = lost.filter((name) => !filled.includes(name));
  const notices = [
    atRisk.length && `This browser has no room for ${inWords(atRisk)}, which a reload would lose.`,
    lost.length && `The reload lost ${inWords(lost)}, for which this browser had no room.`,
  ];
  byId("unsaved").textContent = notices.filter(Boolean).join(" ");
  return !atRisk.length;
}
