// Line charts of jobs' metrics.

import { json } from "./api.js";
import { h } from "./dom.js";
import { jobColour } from "./parts.js";
import { resource } from "./state.js";
import { METRIC_KEYS, metric, number } from "./words.js";

const [WIDTH, HEIGHT, LEFT, TOP, BOTTOM, RIGHT] = [420, 230, 42, 10, 26, 22];
const MOST_POINTS = 400;

export const historyOf = (job) =>
  resource(`history ${job.id}`, [job.step, job.metrics], () => json(`/jobs/${job.id}/metrics`)).value ?? [];

// Round values from at or below `low` to at or above `high`.
function ticks(low, high, smallest = 0) {
  const rough = (high - low || 1) / 4;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(
    smallest,
    power *
      [1, 2, 2.5, 5, 10].find(
        (factor) => factor * power >= rough && (factor * power) % (smallest || factor * power) === 0,
      ),
  );
  const first = Math.floor(low / step);
  return Array.from({ length: Math.max(1, Math.ceil(high / step) - first) + 1 }, (_, index) =>
    Number(((first + index) * step).toPrecision(6)),
  );
}

function chart(name, key, scale, jobs) {
  const curves = jobs
    .map((job) => {
      const points = historyOf(job)
        .filter((line) => key in line)
        .map((line) => [line.step, line[key] * scale]);
      const stride = Math.ceil(points.length / MOST_POINTS);
      return { job, points: points.filter((_, index) => (points.length - 1 - index) % stride === 0) };
    })
    .filter(({ points }) => points.length);
  if (!curves.length) return null;
  const values = curves.flatMap(({ points }) => points.map(([, value]) => value));
  const steps = ticks(0, Math.max(4, ...curves.map(({ job }) => job.steps)), 1);
  const levels = ticks(Math.min(0, ...values), Math.max(...values));
  const x = (step) => LEFT + (step / steps.at(-1)) * (WIDTH - LEFT - RIGHT);
  const y = (value) => HEIGHT - BOTTOM - ((value - levels[0]) / (levels.at(-1) - levels[0])) * (HEIGHT - TOP - BOTTOM);
  return h(
    "figure.chart",
    { key },
    h("figcaption", name, h("span.quiet", " by step")),
    h(
      "svg",
      { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": name },
      levels.map((level) => [
        h("line", { x1: LEFT, x2: WIDTH - RIGHT, y1: y(level), y2: y(level) }),
        h("text", { x: LEFT - 6, y: y(level) + 4, "text-anchor": "end" }, level),
      ]),
      steps.map((step) => h("text", { x: x(step), y: HEIGHT - 6, "text-anchor": "middle" }, number(step))),
      curves.map(({ job, points }) =>
        h(
          "g",
          { key: job.id, color: jobColour(job) },
          h("polyline", { points: points.map(([step, value]) => `${x(step)},${y(value)}`).join(" ") }),
          points.length < 20 && points.map(([step, value]) => h("circle", { cx: x(step), cy: y(value), r: 3.5 })),
        ),
      ),
    ),
  );
}

export function curves(jobs) {
  const scores = METRIC_KEYS.map((key) => chart(`${metric(key).name} in %`, `val/${key}`, metric(key).scale, jobs));
  const charts = [chart("Training loss", "train/loss", 1, jobs), ...scores].filter(Boolean);
  return charts.length ? h("div.charts", charts) : h("p.quiet", "Curves appear after the first steps.");
}
