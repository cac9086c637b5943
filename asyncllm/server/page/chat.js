// The chat box, with the choice of a model and the request for a key.

import { AnswerView } from "./answer.js";
import { listModels, setKey, streamChat } from "./api.js";
import { byId, count, element } from "./dom.js";

const [log, message, system, model] = ["log", "message", "system", "model"].map(byId);
let history = [];
let running = null; // the AbortController of the answer under way

async function ask() {
  const turns = history; // "New chat" may replace `history` while this answer streams
  const question = { role: "user", content: message.value };
  const context = system.value.trim() ? [{ role: "system", content: system.value }] : [];
  const answer = new AnswerView();
  log.append(element("p", "question", question.content), answer.node);
  log.scrollTop = log.scrollHeight;
  message.value = "";
  setRunning(new AbortController(), answer);
  try {
    for await (const chunk of streamChat(model.value, [...context, ...turns, question], running.signal)) {
      answer.take(chunk);
      redraw(answer);
    }
  } catch (error) {
    if (running.signal.aborted) answer.note("Stopped");
    else answer.fail(error);
    if (error.status === 401 || error.status === 404) showModels(); // the key changed, or the adapter was unloaded
    if (!answer.text && !running.signal.aborted) message.value ||= question.content; // so it can be sent again
  }
  if (answer.text && model.hidden) showModels(); // the server was unreachable when the page loaded
  if (answer.text) turns.push(question, { role: "assistant", content: answer.text });
  answer.showCost();
  setRunning(null, answer);
  redraw(answer);
}

function setRunning(controller, answer) {
  running = controller;
  answer.node.setAttribute("aria-busy", Boolean(running));
  byId("send").textContent = running ? "Stop" : "Send";
}

let frame = 0;
let follows = true; // whether the log scrolls to new text, which it does until the reader scrolls up
let lastTop = 0;

/** Redraws at most once a frame, however fast the tokens come. */
function redraw(answer) {
  frame ||= requestAnimationFrame(() => {
    frame = 0;
    answer.showCost();
    if (follows) log.scrollTop = log.scrollHeight;
  });
}

async function showModels(refusal = "This server needs an API key") {
  try {
    const chosen = model.value;
    const options = (await listModels()).map(({ id, parent }) => {
      return new Option(parent ? `${id} (adapter)` : id, id, false, id === chosen);
    });
    // Replacing the options closes the list if it is open, so they are replaced only if they have changed.
    if (String(options.map((one) => one.value)) !== String([...model.options].map((one) => one.value))) {
      model.replaceChildren(...options);
    }
    model.hidden = false;
    if (!byId("key-form").hidden) message.focus();
    byId("key-form").hidden = true;
  } catch (error) {
    if (error.status !== 401) return; // the page's header already shows that the server is unreachable
    byId("key-label").textContent = refusal;
    byId("key-form").hidden = false;
    byId("key").select();
    byId("key").focus();
  }
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (running) running.abort();
  else if (message.value.trim()) ask();
});
message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) byId("composer").requestSubmit();
});
document.addEventListener("keydown", (event) => event.key === "Escape" && running?.abort());
log.addEventListener("scroll", () => {
  follows = log.scrollHeight - log.scrollTop - log.clientHeight < 40 || (follows && log.scrollTop >= lastTop);
  lastTop = log.scrollTop;
});
byId("clear").addEventListener("click", () => {
  running?.abort();
  history = [];
  log.replaceChildren();
  message.focus();
});
system.addEventListener("input", () => {
  byId("context-size").textContent = system.value && `${count(system.value.length)} characters`;
});
byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  // The server compares the header's bytes with its key's UTF-8, so each byte is sent as one character.
  setKey(String.fromCharCode(...new TextEncoder().encode(byId("key").value.trim())));
  showModels("That key was refused");
});
model.addEventListener("focus", () => showModels()); // adapters may have been loaded or unloaded
showModels();
