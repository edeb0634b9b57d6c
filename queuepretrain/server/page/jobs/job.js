// One job: how it is going, what it was given, and what came of it.

import { trainAgain } from "../new/draft.js";
import { json, save, text } from "../shared/api.js";
import { curves } from "../shared/charts.js";
import { dataView, remarks } from "../shared/data.js";
import { h } from "../shared/dom.js";
import { button, jobColour, loaded, problem, swatch } from "../shared/parts.js";
import { jobWithId, resource } from "../shared/state.js";
import {
  count,
  fileName,
  isActive,
  kindOf,
  mainMetric,
  metric,
  moment,
  percent,
  sentence,
  title,
} from "../shared/words.js";
import { badge, cancelOrResume, deleteButton, progress } from "./actions.js";
import { downloadsView } from "./downloads.js";
import { trialView } from "./trial.js";

const LOG_MS = 3000;
const VERDICTS = {
  better: "Better than its start, by more than noise.",
  worse: "Worse than its start, by more than noise.",
  "within noise": "The difference from its start is within noise.",
  "too few to tell": "There are too few validation pictures to tell the difference from noise.",
};

const part = (job, name, version = null, get = json) =>
  resource(`${name} ${job.id}`, version, () => get(`/jobs/${job.id}/${name}`));
const logOf = (job) => part(job, "log", [job.state, isActive(job) && Math.floor(Date.now() / LOG_MS)], text);
const hasReport = (job) => job.model && ![undefined, "teacher_cosine"].includes(mainMetric(job));
const card = (name, ...content) => h("section.card", { "aria-label": name }, name && h("h2", name), ...content);

function scoreView(job) {
  const key = mainMetric(job);
  if (!key)
    return (
      job.state === "finished" && card("Score", h("p.quiet", "This job had no validation set, so it has no score."))
    );
  const known = job.evaluated && part(job, "evaluation").value;
  const before = known ? known.before : job.metrics[`${key}_before`];
  const pictures = known?.scores?.images ?? job.metrics.images;
  const figure = (name, value, about) =>
    h("div", h("dt", name), h("dd", value == null ? "–" : percent(key, value), about && h("small", sentence(about))));
  return card(
    metric(key).name,
    h(
      "dl.facts.scores",
      (known || before != null) && figure("Before", before, known ? known.baseline : "The starting model"),
      figure(
        job.state === "finished" ? "After" : "So far",
        known ? known.after : job.metrics[key],
        known && VERDICTS[known.verdict],
      ),
    ),
    h(
      "p.quiet",
      sentence(
        `${metric(key).about}, on ${pictures ? count(pictures, "validation picture") : "the validation pictures"}`,
      ),
    ),
    hasReport(job) &&
      h(
        "p",
        h(
          "a",
          { href: `#/jobs/${job.id}/report` },
          job.evaluated ? "See where it goes wrong" : "Compare it with its start, and see where it goes wrong",
        ),
      ),
  );
}

function overview(job) {
  return [
    job.error && problem(job.error, h("a", { href: `#/jobs/${job.id}/log` }, "See the log")),
    job.state === "running" &&
      !job.step &&
      card("Now", h("pre", logOf(job).value?.trim().split("\n").pop() || "Starting…")),
    scoreView(job),
    card("Curves", curves([job])),
    remarks(job) && card("About its data", remarks(job)),
  ];
}

// The frame runs no script. It has this page's origin only so that its height can be measured.
function reportView(job) {
  function onload({ target }) {
    const page = target.contentDocument.documentElement;
    new ResizeObserver(() => requestAnimationFrame(() => (target.style.height = `${page.offsetHeight + 2}px`))).observe(
      page,
    );
  }
  return loaded(
    part(job, "report", null, text),
    (html) => [
      h(
        "div.row",
        button("", "Save the report", () =>
          save(new Blob([html], { type: "text/html" }), fileName(job, "report.html")),
        ),
      ),
      h("iframe", { sandbox: "allow-same-origin", srcdoc: html, title: "Evaluation report", onload }),
    ],
    "Scoring the model on its validation set…",
  );
}

function settingsView(job) {
  const table = (pairs) =>
    h(
      "dl.settings",
      pairs.map(([key, value]) =>
        h("div", h("dt", key), h("dd", typeof value === "string" ? value : JSON.stringify(value))),
      ),
    );
  const given = Object.entries({ preset: job.preset, ...job.settings }).filter(([, value]) => value != null);
  const all = part(job, "settings", [job.state, job.step > 0]);
  return [
    card(
      "As it was asked for",
      table(given.map(([key, value]) => [key, jobWithId(value) ? title(jobWithId(value)) : value])),
    ),
    card(
      "All its settings",
      loaded(all, (settings) => table(Object.entries(settings).filter(([, value]) => value != null))),
    ),
  ];
}

function logView(job) {
  return card(
    "",
    loaded(logOf(job), (log) =>
      h("div.log", { tabindex: 0, role: "log", "aria-label": "Log" }, h("pre", log || "Nothing has been printed yet.")),
    ),
  );
}

const TABS = {
  overview: { name: "Overview", view: overview },
  try: { name: "Try it", view: trialView, fits: (job) => job.model },
  report: { name: "Report", view: reportView, fits: hasReport },
  download: { name: "Download", view: downloadsView, fits: (job) => job.model },
  data: { name: "Data", view: (job) => card("", loaded(part(job, "data"), dataView)) },
  settings: { name: "Settings", view: settingsView },
  log: { name: "Log", view: logView },
};

export function jobView(id, asked) {
  const job = jobWithId(id);
  if (!job)
    return h(
      "div.card",
      h("h1", { tabindex: -1 }, "No such job"),
      h("p", "It may have been deleted. ", h("a", { href: "#/jobs" }, "See all jobs")),
    );
  const tabs = Object.entries(TABS).filter(([, { fits }]) => !fits || fits(job));
  const [shown, { view }] = tabs.find(([key]) => key === asked) ?? tabs[0];
  return [
    h(
      "div.heading",
      h(
        "div",
        h("h1", { tabindex: -1 }, swatch(jobColour(job)), title(job)),
        h(
          "p.quiet",
          badge(job),
          ` ${kindOf(job)} · ${count(job.samples, "sample")} · ${moment(job.created)} · `,
          h("code", job.id),
        ),
      ),
      h(
        "div.row",
        cancelOrResume(job),
        button("", "Train again", () => trainAgain(job)),
        deleteButton(job),
      ),
    ),
    progress(job),
    h(
      "nav.tabs",
      { "aria-label": "Job" },
      tabs.map(([key, { name }]) =>
        h("a", { key, href: `#/jobs/${id}/${key}`, "aria-current": key === shown && "page" }, name),
      ),
    ),
    h("div.stack", { key: shown }, view(job)),
  ];
}
