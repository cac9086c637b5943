// The ways in which an answer can end: the words that the reader gets, and the ways out that are offered.

import { count } from "./dom.js";

const RETRY = ["retry", "edit"];
const SHORTEN = ["drop", "edit", "document", "retry"];

export const FINISHED = { remedies: [] };
export const STOPPED = { note: "Stopped", remedies: RETRY };
export const RELOADED = { note: "Stopped by a reload", remedies: RETRY };

const contextOf = (tokens) => (tokens ? `The model's context of ${count(tokens)} tokens` : "The model's context");

/** For an answer that was cut off. A model may have a limit for answers that is lower than its context. */
export function cutOff(usage, contextTokens) {
  if (usage?.prompt_tokens + usage?.completion_tokens >= contextTokens) {
    return { note: `${contextOf(contextTokens)} is full, so the answer was cut off.`, remedies: SHORTEN };
  }
  return { note: "Cut off at the length limit", remedies: [] };
}

/** For a `CallError`. `detail` has the server's own words. */
export function failure({ kind, message }, contextTokens) {
  const [error, remedies, detail] = {
    unreachable: ["The server can't be reached. Check that it is running.", RETRY],
    broken: ["The connection was lost before the answer's end.", RETRY],
    key: ["This server needs an API key. Enter it above, and the question is sent again.", ["key", "edit"]],
    tooLong: [`${contextOf(contextTokens)} is too small for this. Shorten it to go on.`, SHORTEN],
    unavailable: ["The server can't answer right now.", RETRY, message],
    other: ["The server did not answer this.", RETRY, message],
  }[kind];
  return { error, detail, remedies };
}
