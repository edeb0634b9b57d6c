// All the jobs, and the curves of those that are ticked.

import { curves } from "../shared/charts.js";
import { h } from "../shared/dom.js";
import { jobColour, swatch } from "../shared/parts.js";
import { app, changed } from "../shared/state.js";
import { count, kindOf, mainMetric, metric, percent, sentence, title } from "../shared/words.js";
import { badge, cancelOrResume, progress } from "./actions.js";

const ticked = new Map(); // by id. The newest job that has curves is ticked until the user says otherwise.

const isTicked = (job) => ticked.get(job.id) ?? job === app.jobs.find(({ step }) => step > 0);

function row(job) {
  const onchange = (event) => (ticked.set(job.id, event.target.checked), changed());
  const score = mainMetric(job);
  return h(
    "li",
    { key: job.id, "aria-label": title(job) },
    h("input", {
      type: "checkbox",
      checked: isTicked(job),
      onchange,
      "aria-label": `Compare ${title(job)}`,
      style: `accent-color: ${jobColour(job)}`,
    }),
    h(
      "div.name",
      h("a", { href: `#/jobs/${job.id}` }, title(job)),
      h("small", `${kindOf(job)} · ${count(job.samples, "sample")}`),
      job.error && h("small.error", sentence(job.error)),
    ),
    h("div.state", badge(job), progress(job)),
    h("div.score", score && [h("b", percent(score, job.metrics[score])), h("small", metric(score).name)]),
    h("div.act", cancelOrResume(job) ?? h("a.button", { href: `#/jobs/${job.id}/try` }, "Try it")),
  );
}

export function listView() {
  const compared = app.jobs.filter(isTicked);
  const legend = h(
    "ul.chips",
    { "aria-label": "Legend" },
    compared.map((job) => h("li", { key: job.id }, swatch(jobColour(job)), title(job))),
  );
  return [
    h("div.heading", h("h1", { tabindex: -1 }, "Jobs"), h("a.button.primary", { href: "#/new" }, "New job")),
    app.jobs.length ? h("ul.card.jobs", app.jobs.map(row)) : h("p.card.quiet", "There are no jobs yet."),
    app.jobs.length > 0 &&
      h(
        "section.card",
        h("h2", "Compare"),
        compared.length ? [legend, curves(compared)] : h("p.quiet", "Tick jobs to see their curves together."),
      ),
  ];
}
