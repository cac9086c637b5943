// DOM helpers. Strings are only ever added as text nodes, so that a model's output can't become markup.

export const byId = (id) => document.getElementById(id);
export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

/** A list item such as "<b>12</b> computed". `colour` is a class of the style sheet. */
export const reading = (value, label, colour = "") => element("li", colour, element("b", "", value), ` ${label}`);

export const count = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 1 : 0 });

export const duration = (seconds) => (seconds < 1 ? `${Math.round(1000 * seconds)} ms` : `${count(seconds)} s`);

/** A click often changes what is under the pointer, so the second click of a double click is ignored. */
export function onClick(button, act) {
  button.addEventListener("click", (event) => event.detail > 1 || act());
  return button;
}
