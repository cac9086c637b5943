// The conversation, as plain data. The screen and each request are both made from it, so they can't disagree.

/** A question and its answer. `ending` is null while the answer is under way, and later says how it ended. */
export const newTurn = (question) => ({ question, reasoning: "", text: "", usage: null, timing: null, ending: null });

/** Adds a streamed chunk, which came `seconds` after the question was sent. */
export function addChunk(turn, chunk, seconds) {
  const { content, reasoning } = chunk.choices[0]?.delta ?? {};
  turn.reasoning += reasoning ?? "";
  turn.text += content ?? "";
  const tokens = chunk.usage?.completion_tokens ?? 0;
  if (tokens > (turn.usage?.completion_tokens ?? 0)) {
    turn.timing = { firstAt: seconds, firstTokens: tokens, ...turn.timing, lastAt: seconds };
  }
  turn.usage = chunk.usage ?? turn.usage;
}

export class Conversation {
  /** `removed` has a list of turns for each removal that can be undone. */
  constructor(turns, removed) {
    this.turns = turns;
    this.removed = removed;
  }

  /** A question without an answer is joined to the next, because some chat templates refuse two in a row. */
  messages(system) {
    const messages = system.trim() ? [{ role: "system", content: system }] : [];
    for (const { question, text } of this.turns) {
      if (messages.at(-1)?.role === "user") messages.at(-1).content += `\n\n${question}`;
      else messages.push({ role: "user", content: question });
      if (text) messages.push({ role: "assistant", content: text });
    }
    return messages;
  }

  clear() {
    if (this.turns.length) this.removed = [this.turns.splice(0)];
  }

  /** Each removal from the start makes the server compute the rest again, so one large removal beats many small. */
  dropOlderHalf() {
    this.removed.push(this.turns.splice(0, Math.floor(this.turns.length / 2)));
  }

  undo() {
    this.turns.unshift(...this.removed.pop());
  }
}
