// Small pieces that several views share.

import { h } from "./dom.js";
import { forgetFailures } from "./state.js";
import { sentence } from "./words.js";

const FIRST_COLOURS = [
  "#3b7ddd",
  "#e8730c",
  "#1fa463",
  "#d6409f",
  "#8e63e6",
  "#0ea5b7",
  "#c99700",
  "#e5484d",
  "#7c9a12",
  "#a9714b",
];

// No two indexes share one. All show on light and on dark.
export function colour(index) {
  return (
    FIRST_COLOURS[index] ??
    `hsl(${((index * 137.508) % 360).toFixed(1)} ${[75, 45][index % 2]}% ${[40, 52, 64][index % 3]}%)`
  );
}

export const jobColour = (job) => colour(job.number - 1);
export const swatch = (tint) => h("span.swatch", { style: `background: ${tint}` });

export const problem = (message, ...more) => h("div.note.bad", { role: "alert" }, h("p", sentence(message)), ...more);
export const waiting = (words) => h("p.waiting", { role: "status" }, h("span.spinner"), words);

export const field = (label, input, hint) =>
  h("div.field", h("label", h("span", label), input), hint && h("small", hint));

// Options are [value, text].
export function select(options, value, onChange) {
  const onchange = (event) => onChange(event.target.value);
  return h(
    "select",
    { value, onchange },
    options.map(([key, words]) => h("option", { key, value: key }, words)),
  );
}

// A disabled button would lose the keyboard's focus, so a busy one only says so and does nothing.
export function button(selector, words, onPress, isBusy = false) {
  const onclick = (event) => isBusy || onPress(event);
  return h(`button${selector}`, { type: "button", onclick, "aria-disabled": isBusy && "true" }, words);
}

// The input is emptied each time, or choosing a mended file again would not count as a change.
export function filePicker(words, attributes, onFiles) {
  function onchange({ target }) {
    const files = [...target.files];
    target.value = "";
    if (files.length) onFiles(files);
  }
  return h("label.button.picker", words, h("input", { type: "file", onchange, ...attributes }));
}

export function dropTarget(onDrop) {
  const mark = (isOver) => (event) => {
    event.preventDefault();
    event.currentTarget.toggleAttribute("data-over", isOver);
  };
  return {
    ondragover: mark(true),
    ondragleave: mark(false),
    ondrop: (event) => (mark(false)(event), onDrop(event.dataTransfer)),
  };
}

// A resource's view, once it has come.
export function loaded(held, view, words = "Loading…") {
  if (held.error) return problem(held.error.message, button("", "Try again", forgetFailures));
  return held.value === undefined ? waiting(words) : view(held.value);
}

export const facts = (pairs) =>
  h(
    "dl.facts",
    pairs.filter(Boolean).map(([name, value]) => h("div", h("dt", name), h("dd", value))),
  );
