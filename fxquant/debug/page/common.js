"use strict";
// Users' text reaches the page only as text nodes, through `make`.

const byId = (id) => document.getElementById(id);

function fill(element, attributes, children) {
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else element.setAttribute(key, value);
  }
  for (const child of children.flat()) if (child) element.append(child);
  return element;
}

const make = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const draw = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** One line of text, which loses its start if there is no room. */
const keepingEnd = (text, tag = "span") => make(tag, { class: "end", title: text }, make("bdi", { dir: "ltr" }, text));

/** The attributes of something that Tab reaches, and that a click, Enter or Space presses. */
const pressable = (action) => ({
  tabindex: 0,
  onclick: action,
  onkeydown: (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    action();
  },
});

/** A line of code and its Copy button. `navigator.clipboard` would be missing on a page that plain HTTP serves. */
function copyable(label, line) {
  const code = keepingEnd(line, "code"), button = make("button", { "aria-live": "polite" }, "Copy");
  button.addEventListener("click", () => {
    getSelection().selectAllChildren(code.firstChild);
    button.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl + C";
  });
  button.addEventListener("blur", () => (button.textContent = "Copy"));
  return make("div", { class: "fix" }, label, code, button);
}

const known = (value) => value !== null && value !== undefined && !Number.isNaN(value);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const visible = (text) => text.replace(/[\u0000-\u001f]/g, (c) => JSON.stringify(c).slice(1, -1));
const orBlank = (format) => (value) => (known(value) ? format(value) : "");

const show = {
  number: orBlank((x) => (x && Math.abs(x) < 1e-3 ? x.toExponential(1) : String(Number(x.toPrecision(3))))),
  decibels: orBlank((x) => (x === Infinity ? "exact" : x === -Infinity ? "\u2212\u221e dB" : `${x.toFixed(1)} dB`)),
  time: orBlank((ms) => `${ms.toFixed(ms >= 100 ? 0 : ms >= 10 ? 1 : ms >= 1 ? 2 : 3)} ms`),
  share: orBlank((x) => (x > 0 && x < 1e-5 ? "< 0.001 %" : `${Number((100 * x).toPrecision(x < 0.1 ? 2 : 3))} %`)),
  rate: orBlank((x) => x.toFixed(1)),
  bytes: (n) => (n >= 1e6 ? `${(n / 1e6).toFixed(1)} MB` : `${(n / 1e3).toFixed(1)} kB`),
  count: (n) => (n ? n.toLocaleString("en") : ""),
  result: (node) => [node.dtype, node.shape && node.shape.join("\u00d7")].filter(Boolean).join(" "),
};

/** Buttons of which one is pressed. Returns a function that presses one by its label. */
function choice(container, labels, onChoose) {
  const buttons = labels.map((label) => make("button", { onclick: () => press(label) }, label));
  function press(label) {
    buttons.forEach((button, index) => button.setAttribute("aria-pressed", labels[index] === label));
    onChoose(label);
  }
  container.append(...buttons);
  return press;
}
