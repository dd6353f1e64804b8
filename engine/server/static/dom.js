// Whatever comes from the server or the user is set as text, so it is never read as HTML.

export const $ = (selector) => document.querySelector(selector);

export function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}
