// What was read from a set of files: before a job starts, and in the job's own view.

import { h } from "./dom.js";
import { colour, facts, swatch } from "./parts.js";
import { picture } from "./pictures.js";
import { count, number, sentence } from "./words.js";

const SAMPLES = { pairs: "Pairs to train on", clicks: "Clicks to train on", vqa: "Questions to train on" };
const CLASSES_SHOWN = 24;
const FEW_TO_SCORE = 30;

function counts(data) {
  const name = SAMPLES[data.kind] ?? (data.kind ? "Pictures to train on" : "Samples to train on");
  const validation = data.held_out ? "Pictures held out for scoring" : "Pictures for scoring";
  return facts([
    [name, number(data.samples)],
    data.images && data.images !== data.samples && ["Different pictures", number(data.images)],
    data.val_images != null && [validation, data.val_images ? number(data.val_images) : "None"],
    data.class_count && [data.kind === "vqa" ? "Different answers" : "Classes", number(data.class_count)],
  ]);
}

export function remarks({ notes, problems }) {
  if (!notes.length && !problems.length) return null;
  return h(
    "div.note.warning",
    h(
      "ul",
      notes.map((note) => h("li", sentence(note))),
    ),
    problems.length > 0 &&
      h(
        "details",
        { open: problems.length <= 3 },
        h("summary", "Pictures that are skipped"),
        h(
          "ul",
          problems.map((words) => h("li", words)),
        ),
      ),
  );
}

export function dataView(data) {
  const names = data.classes.map(({ name }) => name);
  const colourOf = (label) =>
    label === "background" ? "transparent" : colour(names.includes(label) ? names.indexOf(label) : names.length);
  const isDrawn = data.kind === "detection" || data.kind === "segmentation";
  return [
    counts(data),
    data.layout &&
      h("p.quiet", `Read as ${data.layout}${data.from_labels ? ", with each class's name as its caption" : ""}.`),
    remarks(data) ?? (data.kind && h("p.note.good", "Nothing is skipped.")),
    data.val_images === 0 &&
      data.kind !== "clicks" &&
      h("p.note.warning", "No pictures are left to score the model on, so it will have no score or report."),
    data.held_out &&
      data.val_images > 0 &&
      data.val_images < FEW_TO_SCORE &&
      h("small", "A score on so few pictures is rough. The setting data.holdout=0.2 holds out a fifth."),
    names.length > 0 &&
      h(
        "ul.chips",
        { "aria-label": "Classes" },
        data.classes
          .slice(0, CLASSES_SHOWN)
          .map(({ name, count: times }) =>
            h("li", isDrawn && swatch(colourOf(name)), name, times != null && h("span.quiet", ` ${number(times)}`)),
          ),
        data.class_count > CLASSES_SHOWN && h("li.quiet", `and ${count(data.class_count - CLASSES_SHOWN, "other")}`),
      ),
    h(
      "div.gallery",
      { class: isDrawn && "large" },
      data.examples.map((example) =>
        h("figure", picture(example, isDrawn ? 4 / 3 : 1, colourOf), h("figcaption", example.text || example.image)),
      ),
    ),
  ];
}
