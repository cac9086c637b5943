// The scrolling list of turns.

import { byId } from "./dom.js";
import { TurnView } from "./turn.js";

const log = byId("log");
let views = new Map(); // by turn
let frame = 0;
let follows = true; // whether the log scrolls to new text, which it does until the reader scrolls up
let lastTop = 0;

/** Shows these turns and no others, with `buttons` under the last. */
export function showTurns(turns, buttons) {
  const before = views;
  views = new Map(turns.map((turn) => [turn, before.get(turn) ?? new TurnView(turn)]));
  for (const [turn, view] of before) if (!views.has(turn)) view.node.remove();
  // Turns that are already there are not moved, or a screen reader would read them all out again.
  let next = null;
  for (const view of [...views.values()].reverse()) {
    if (!view.node.isConnected) byId("turns").insertBefore(view.node, next);
    view.offer(next ? [] : buttons);
    next = view.node;
  }
  follows ||= !before.has(turns.at(-1));
  follow();
}

export function showEnding(turn) {
  views.get(turn)?.update();
}

/** Redraws at most once a frame, however fast the tokens come. */
export function showProgress(turn) {
  frame ||= requestAnimationFrame(() => {
    frame = 0;
    if (!turn.ending) views.get(turn)?.update();
    follow();
  });
}

function follow() {
  if (follows) log.scrollTop = log.scrollHeight;
}

log.addEventListener("scroll", () => {
  follows = log.scrollHeight - log.scrollTop - log.clientHeight < 40 || (follows && log.scrollTop >= lastTop);
  lastTop = log.scrollTop;
});
