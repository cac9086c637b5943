// Shows one answer: its text, its speed, and where its prompt's tokens came from.

import { count, element, fromTemplate, reading } from "./dom.js";

const STORE_COLOURS = ["store", "store-2", "store-3"];

export class AnswerView {
  node = fromTemplate("answer");
  text = "";
  #sentAt = performance.now();
  // For the first and the latest chunk that had tokens: when it arrived, and how many tokens had come by then.
  #first = null;
  #latest = null;
  #usage = null;

  take(chunk) {
    const [choice] = chunk.choices;
    const { content, reasoning } = choice?.delta ?? {};
    if (reasoning) {
      this.#part(".reasoning").hidden = false;
      this.#part(".reasoning p").append(reasoning);
    }
    if (content) {
      this.text += content;
      this.#part(".text").append(content);
    }
    if (choice?.finish_reason === "length") this.note("Cut at the length limit");
    this.#usage = chunk.usage ?? this.#usage;
    const tokens = this.#usage?.completion_tokens ?? 0;
    if (tokens > (this.#latest?.tokens ?? 0)) {
      this.#latest = { at: performance.now(), tokens };
      this.#first ??= this.#latest;
    }
  }

  note(words) {
    this.#part(".text").after(element("p", "quiet note", words));
  }

  fail(error) {
    Object.assign(this.#part(".error"), { hidden: false, textContent: error.message });
  }

  showCost() {
    if (!this.#first) return;
    this.#part("footer").hidden = false;
    this.#showSpeed();
    this.#showSources();
  }

  #showSpeed() {
    const wait = Math.round(this.#first.at - this.#sentAt);
    const seconds = (this.#latest.at - this.#first.at) / 1000;
    const facts = [reading(wait < 1000 ? `${wait} ms` : `${(wait / 1000).toFixed(2)} s`, "to first token")];
    if (seconds) facts.push(reading(count((this.#latest.tokens - this.#first.tokens) / seconds), "tokens/s"));
    facts.push(reading(count(this.#usage.prompt_tokens), "in"), reading(count(this.#latest.tokens), "out"));
    this.#part(".facts").replaceChildren(...facts);
  }

  #showSources() {
    const details = this.#usage.prompt_tokens_details ?? {};
    const { local = 0, ...stores } = details.cached_tokens_by_tier ?? {};
    const sources = [
      [local, "found locally", "local"],
      ...Object.entries(stores).map(([name, tokens], index) => {
        return [tokens, `loaded from ${name}`, STORE_COLOURS[index % STORE_COLOURS.length]];
      }),
      [this.#usage.prompt_tokens - (details.cached_tokens ?? 0), "computed", "computed"],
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
