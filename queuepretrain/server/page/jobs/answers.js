// A model's answer for one picture, and the matches of a search.

import { h } from "../shared/dom.js";
import { colour, swatch } from "../shared/parts.js";
import { picture } from "../shared/pictures.js";
import { set } from "../shared/state.js";
import { count } from "../shared/words.js";

export const LOWEST_SCORE = 0.05; // boxes down to this are fetched, so that the threshold moves with no new call
const SCORES_SHOWN = 8;
const [TALLEST, WIDEST] = [0.8, 2];

const share = (value) => `${(100 * value).toFixed(value < 0.995 ? 1 : 0)}%`;

// Rows are [name, value from 0 to 1, the value in words, colour].
function bars(rows) {
  return h(
    "ul.bars",
    rows.map(([name, value, words, tint]) =>
      h(
        "li",
        h("span", tint && swatch(tint), name),
        h("b", words),
        h(
          "span.bar",
          h("span", {
            style: `width: ${100 * value}%${tint && tint !== "transparent" ? `; background: ${tint}` : ""}`,
          }),
        ),
      ),
    ),
  );
}

function threshold(trial, value) {
  const oninput = (event) => set(trial, { threshold: Number(event.target.value) });
  return h(
    "label.threshold",
    h("span", "Lowest score shown ", h("b", value.toFixed(2))),
    h("input", {
      type: "range",
      min: LOWEST_SCORE,
      max: 0.95,
      step: 0.01,
      value: String(Number(value.toFixed(2))),
      oninput,
    }),
  );
}

function findings(answer, objects, lowest, trial, colourOf) {
  if (answer.segments) {
    const pixels = answer.segments[0].rle.size[0] * answer.segments[0].rle.size[1];
    return bars(
      answer.segments
        .toSorted((a, b) => b.pixels - a.pixels)
        .map((one) => [one.label, one.pixels / pixels, share(one.pixels / pixels), colourOf(one.label)]),
    );
  }
  if (objects) {
    const rows = objects
      .slice(0, SCORES_SHOWN)
      .map(({ label, score }) => [label, score, score.toFixed(2), colourOf(label)]);
    const counts = [...Map.groupBy(objects, ({ label }) => label)].map(([label, own]) =>
      h("li", swatch(colourOf(label)), label, h("b", ` ${own.length}`)),
    );
    return [
      h("p.verdict", objects.length ? count(objects.length, "object") : "Nothing scores that high"),
      threshold(trial, lowest),
      objects.length > rows.length && [h("ul.chips", counts), h("small", `The ${rows.length} surest:`)],
      bars(rows),
    ];
  }
  if (!answer.scores) return h("p.verdict", answer.caption);
  const scores = Object.entries(answer.scores);
  const tags = answer.labels && scores.filter(([, score]) => score >= lowest).map(([name]) => name);
  return [
    h("p.verdict", tags ? tags.join(", ") || "No label" : (answer.label ?? answer.answer)),
    tags && threshold(trial, lowest),
    bars(
      scores.slice(0, Math.max(SCORES_SHOWN, tags?.length ?? 0)).map(([name, score]) => [name, score, share(score)]),
    ),
  ];
}

export function answerView(answer, shown, job, trial) {
  const lowest = trial.threshold ?? Math.max(LOWEST_SCORE, job.model.min_score);
  const objects = answer.objects?.filter(({ score }) => score >= lowest);
  const labels = [...new Set((answer.objects ?? answer.segments ?? []).map(({ label }) => label))]
    .filter((label) => label !== "background")
    .sort();
  const colourOf = (label) => (labels.includes(label) ? colour(labels.indexOf(label)) : "transparent");
  const shape = shown.size ? Math.min(WIDEST, Math.max(TALLEST, shown.size[0] / shown.size[1])) : 4 / 3;
  return h(
    "div.answer",
    picture({ ...answer, ...shown, objects }, shape, colourOf),
    h("div.stack", findings(answer, objects, lowest, trial, colourOf)),
  );
}

export function matchesView(matches, shown) {
  return h(
    "div.gallery",
    shown && h("figure.query", picture({ ...shown, image: "" }, 1), h("figcaption", h("b", "Your picture"))),
    matches.map((match) =>
      h(
        "figure.match",
        { title: match.image },
        picture(match, 1),
        h("figcaption", h("b", match.score.toFixed(2)), ` ${match.image.split(/[\\/:]/).pop()}`),
      ),
    ),
  );
}
