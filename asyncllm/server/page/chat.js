// The chat box: sends questions, acts on its buttons, and keeps it all over a reload.

import { CallError, streamChat } from "./api.js";
import { Conversation, addChunk, newTurn } from "./conversation.js";
import { byId, count, element, onClick } from "./dom.js";
import { FINISHED, RELOADED, STOPPED, cutOff, failure } from "./endings.js";
import { showEnding, showProgress, showTurns } from "./log.js";
import { askForKey, chosenModel, contextTokens, refreshModels } from "./models.js";
import { keepOverReload } from "./reload.js";
import { load } from "./storage.js";

const [message, system] = ["message", "system"].map(byId);
const conversation = new Conversation(load("turns") ?? [], load("removed") ?? []);
let running = null; // the AbortController of the answer under way
let isLeaving = false; // a reload cuts the connection while this page still runs, and that is no failure

async function ask(question) {
  const turn = newTurn(question);
  conversation.turns.push(turn);
  running = new AbortController();
  isLeaving = false;
  show();
  turn.ending = await answer(turn, running.signal);
  running = null;
  showEnding(turn);
  show();
}

/** Fills in the turn, and returns its ending. */
async function answer(turn, signal) {
  const sentAt = performance.now();
  let isCutOff = false;
  try {
    for await (const chunk of streamChat(chosenModel(), conversation.messages(system.value), signal)) {
      addChunk(turn, chunk, (performance.now() - sentAt) / 1000);
      isCutOff ||= chunk.choices[0]?.finish_reason === "length";
      showProgress(turn);
    }
    return isCutOff ? cutOff(turn.usage, contextTokens()) : FINISHED;
  } catch (error) {
    if (signal.aborted) return STOPPED;
    if (isLeaving) return RELOADED;
    refreshModels(); // the key may have changed, or the adapter been unloaded
    return failure(error instanceof CallError ? error : new CallError("broken"), contextTokens());
  }
}

function send() {
  const question = message.value;
  if (running || !question.trim()) return;
  message.value = "";
  ask(question);
}

function retry() {
  message.focus(); // the button that had the focus is about to go
  ask(conversation.turns.pop().question);
}

function dropAndRetry() {
  conversation.dropOlderHalf();
  retry();
}

function editQuestion() {
  message.value = [conversation.turns.pop().question, message.value].filter(Boolean).join("\n\n");
  message.focus();
  show();
}

function editDocument() {
  byId("context").open = true;
  system.focus();
}

/** The ways out of the last turn's ending that apply now. */
function remedyButtons() {
  const remedies = {
    retry: ["Try again", retry],
    edit: ["Edit the question", editQuestion],
    key: ["Enter the key", askForKey],
    drop: conversation.turns.length > 1 && ["Drop older messages", dropAndRetry],
    document: system.value && ["Edit the document", editDocument],
  };
  const offered = (conversation.turns.at(-1)?.ending?.remedies ?? []).map((name) => remedies[name]);
  return offered.filter(Boolean).map(([label, act]) => onClick(element("button", "", label), act));
}

function show() {
  const removed = conversation.removed.at(-1)?.length;
  byId("removed").hidden = !removed;
  byId("removed-words").textContent = `Removed ${removed} earlier ${removed === 1 ? "question" : "questions"}`;
  byId("welcome").hidden = conversation.turns.length > 0;
  byId("send").textContent = running ? "Stop" : "Send";
  byId("context-size").textContent = system.value && `${count(system.value.length)} characters`;
  keep();
  showTurns(conversation.turns, remedyButtons());
}

function keep() {
  const { turns, removed } = conversation;
  return keepOverReload({ model: chosenModel(), turns, draft: message.value, system: system.value, removed });
}

onClick(byId("send"), () => (running ? running.abort() : send()));
message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
});
document.addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && running?.abort());
onClick(byId("clear"), () => {
  running?.abort();
  conversation.clear();
  message.focus();
  show();
});
onClick(byId("undo"), () => {
  conversation.undo();
  message.focus();
  show();
});
system.addEventListener("input", show);
document.addEventListener("key-accepted", () => {
  if (conversation.turns.at(-1)?.ending?.remedies.includes("key")) retry();
  else message.focus();
});
addEventListener("beforeunload", (event) => {
  isLeaving = true;
  if (!keep()) event.preventDefault();
});
document.addEventListener("visibilitychange", keep); // a phone may discard a hidden tab without any other event

for (const turn of [conversation.turns, ...conversation.removed].flat()) turn.ending ??= RELOADED;
system.value = load("system") ?? "";
message.value = load("draft") ?? "";
show();
