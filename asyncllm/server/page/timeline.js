// The scrapes that the charts are drawn from.

export const SECONDS = 60; // the charts' width
const LOOK_BACK_SECONDS = 15; // kept beyond their left edge, for the rates there
// An outage takes no more of the width than this, so that what came before a long one can still be seen after it.
const LONGEST_GAP_SECONDS = 5;

export const STEP_TOKENS = "vllm:iteration_tokens_total_sum";
const COUNTERS = [STEP_TOKENS, "vllm:prompt_tokens_total", "vllm:generation_tokens_total"];

/** A run is an unbroken series of scrapes. Each has its metrics, its time `at`, and its `place` on the time axis. */
export class Timeline {
  runs = [];
  #isBroken = true;

  get last() {
    return this.runs.at(-1)?.at(-1);
  }

  add(values, at) {
    const { last } = this;
    const gap = Math.min(Math.max(at - (last?.at ?? at), 0), LONGEST_GAP_SECONDS);
    const now = { ...values, at, place: (last?.place ?? 0) + gap, computed: values[STEP_TOKENS] };
    const hasRestarted = COUNTERS.some((name) => now[name] < last?.[name]);
    if (this.#isBroken || hasRestarted) this.runs.push([]);
    this.#isBroken = false;
    this.runs.at(-1).push(now);
    spreadLongStep(this.runs.at(-1));
    const isRecent = ({ place }) => now.place - place <= SECONDS + LOOK_BACK_SECONDS;
    this.runs = this.runs.map((run) => run.filter(isRecent)).filter((run) => run.length);
  }

  /** For a scrape that failed. */
  interrupt() {
    this.#isBroken = true;
  }

  /** From 0 at the charts' left edge to 100 at their right, where the last scrape is. */
  x(scrape) {
    return 100 - (100 * (this.last.place - scrape.place)) / SECONDS;
  }

  /** The time that `x` stands for. */
  timeAt(x) {
    const next = this.runs.flat().find((scrape) => this.x(scrape) >= x);
    return next.at - ((this.x(next) - x) * SECONDS) / 100;
  }
}

/** The server counts a step's tokens when it begins. A long prompt's step takes seconds, so they are spread over it. */
function spreadLongStep(run) {
  const now = run.at(-1);
  const first = run.findIndex((scrape) => scrape[STEP_TOKENS] === now[STEP_TOKENS]);
  const during = run.slice(first);
  if (!first || !during.every((scrape) => scrape["vllm:num_requests_running"])) return;
  const before = run[first - 1];
  const speed = (now[STEP_TOKENS] - before[STEP_TOKENS]) / (now.at - before.at);
  for (const scrape of during) scrape.computed = before[STEP_TOKENS] + speed * (scrape.at - before.at);
}
