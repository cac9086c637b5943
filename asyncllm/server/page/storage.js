// Keeps values over a reload. Session storage belongs to one tab and ends with it, so two tabs never overwrite each
// other, and a pasted document is not left behind for the computer's next user.

const PREFIX = `asyncllm 1 ${location.pathname} `; // one site may have several servers, each under its own path

/** Stores each of the values that fits, the first ones first. Returns the names of those that did not. */
export function save(values) {
  const names = Object.keys(values);
  // The old values go first. They take up room, and must not come back in place of a new one that does not fit.
  for (const name of names) attempt(() => sessionStorage.removeItem(PREFIX + name));
  return names.filter((name) => !attempt(() => sessionStorage.setItem(PREFIX + name, JSON.stringify(values[name]))));
}

/** Null if the value is not stored. */
export function load(name) {
  let value = null;
  attempt(() => (value = JSON.parse(sessionStorage.getItem(PREFIX + name))));
  return value;
}

/** Storage throws when it is full, and also when the browser's settings forbid it. */
function attempt(use) {
  try {
    use();
    return true;
  } catch {
    return false;
  }
}
