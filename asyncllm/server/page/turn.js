// Shows one turn: the question, the answer, its speed, and where its prompt's tokens came from.

import { count, duration, element, fromTemplate, reading } from "./dom.js";

const STORE_COLOURS = ["store", "store-2", "store-3"];
const ROOMY = matchMedia("(min-width: 481px) and (min-height: 481px)");

export class TurnView {
  node = fromTemplate("turn");
  #turn;
  #shown = { ".reasoning p": 0, ".text": 0 }; // how many characters each of these parts has

  constructor(turn) {
    this.#turn = turn;
    this.#part(".question").textContent = turn.question;
    this.#part(".cost").open = ROOMY.matches; // on a phone, all the figures would push the answer out of sight
    this.update();
  }

  update() {
    const { reasoning, text, timing, ending } = this.#turn;
    this.#part(".answer").setAttribute("aria-busy", !ending);
    this.#part(".reasoning").hidden = !reasoning;
    this.#extend(".reasoning p", reasoning);
    this.#extend(".text", text);
    this.#part(".note").textContent = ending?.note ?? "";
    this.#part(".error").hidden = !ending?.error;
    this.#part(".error p").textContent = ending?.error ?? "";
    this.#part(".detail").textContent = ending?.detail ?? "";
    this.#part(".cost").hidden = !timing;
    if (timing) {
      this.#showSpeed();
      this.#showSources();
    }
  }

  offer(buttons) {
    this.#part(".remedies").replaceChildren(...buttons);
  }

  /** Adds only what is new, so that the reader's selection survives. */
  #extend(selector, text) {
    if (text.length > this.#shown[selector]) this.#part(selector).append(text.slice(this.#shown[selector]));
    this.#shown[selector] = text.length;
  }

  #showSpeed() {
    const { usage, timing } = this.#turn;
    const speed = (usage.completion_tokens - timing.firstTokens) / (timing.lastAt - timing.firstAt);
    this.#part(".wait").textContent = duration(timing.firstAt);
    this.#part(".facts").replaceChildren(
      ...(Number.isFinite(speed) ? [reading(count(speed), "tokens/s")] : []),
      reading(count(usage.prompt_tokens), "in"),
      reading(count(usage.completion_tokens), "out"),
    );
  }

  #showSources() {
    const { usage } = this.#turn;
    const details = usage.prompt_tokens_details ?? {};
    const { local = 0, ...stores } = details.cached_tokens_by_tier ?? {};
    const sources = [
      [local, "found locally", "local"],
      ...Object.entries(stores).map(([name, tokens], index) => {
        return [tokens, `loaded from ${name}`, STORE_COLOURS[index % STORE_COLOURS.length]];
      }),
      [usage.prompt_tokens - (details.cached_tokens ?? 0), "computed", "computed"],
    ].filter(([tokens]) => tokens);
    const parts = sources.map(([tokens, , colour]) => {
      const part = element("span", colour);
      part.style.flexGrow = tokens;
      return part;
    });
    this.#part(".bar").replaceChildren(...parts);
    this.#part(".sources").replaceChildren(...sources.map(([tokens, ...rest]) => reading(count(tokens), ...rest)));
  }

  #part(selector) {
    return this.node.querySelector(selector);
  }
}
