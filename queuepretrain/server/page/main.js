// Signing in, new jobs, and the live list with its curves.

import { chart } from "./charts.js";
import { action, api, byId, colour, element, json, put, say } from "./common.js";
import "./trial.js";

const TASKS = ["classification", "detection", "segmentation", "vqa"];
const SCORES = ["mean_recall", "map", "miou", "accuracy"];
const compared = new Map(); // job id -> {step, lines}
let drawn = "";

const title = (job) => job.name || job.id;

function fill(select, options) {
  if (select.dataset.options === JSON.stringify(options)) return; // or an open list would close
  const before = select.value;
  select.dataset.options = JSON.stringify(options);
  select.replaceChildren(...options.map(([value, text]) => element("option", { value, selected: value === before }, text)));
}

function row(job) {
  const button = (text, work) => element("button", { onclick: action(async () => (await work(), refresh())) }, text);
  const onchange = () => (compared.delete(job.id) || compared.set(job.id, {}), refresh());
  const score = SCORES.find((key) => key in job.metrics);
  const active = ["queued", "running"].includes(job.state);
  const skipped = job.skipped_images ? `${job.skipped_images} skipped, such as ${job.problems[0]}` : "";
  const cells = [
    [element("input", { type: "checkbox", checked: compared.has(job.id), onchange, ariaLabel: `Compare ${title(job)}` })],
    [title(job), element("small", { className: "quiet" }, `${job.id} ${skipped}`), element("small", { className: "failed" }, job.error ?? "")],
    [job.preset ?? job.settings.task],
    [job.state],
    [element("progress", { max: job.steps, value: job.step }), `${job.step}/${job.steps}`],
    [score ? `${score} ${job.metrics[score].toPrecision(3)}` : ""],
    [
      active ? button("Cancel", () => api(`/jobs/${job.id}/cancel`, "POST")) : "",
      !active && job.state !== "finished" ? button("Retry", () => api(`/jobs/${job.id}/retry`, "POST")) : "",
      button("Delete", () => confirm(`Delete ${title(job)}, with its data and its model?`) && api(`/jobs/${job.id}`, "DELETE")),
    ],
  ];
  return element("tr", {}, ...cells.map((content) => element("td", {}, ...content)));
}

async function refresh() {
  const jobs = await json("/jobs");
  if (!drawn && jobs.length && !compared.size) compared.set(jobs[0].id, {});
  const state = JSON.stringify([jobs, [...compared.keys()]]);
  if (state === drawn) return;
  drawn = state;
  byId("jobs").replaceChildren(...jobs.map(row));
  byId("no-jobs").hidden = jobs.length > 0;
  const finished = jobs.filter((job) => job.state === "finished").map((job) => [job.id, title(job)]);
  fill(byId("model"), finished);
  fill(byId("init"), [...finished, ["random", "random weights"]]);

  const series = await Promise.all(jobs.filter((job) => compared.has(job.id)).map(async (job, index) => {
    const [seen, mark] = [compared.get(job.id), JSON.stringify([job.step, job.metrics])];
    if (seen.mark !== mark) Object.assign(seen, { lines: await json(`/jobs/${job.id}/metrics`), mark });
    return { name: title(job), colour: colour(index), lines: seen.lines };
  }));
  const charts = ["train/loss", ...SCORES.map((key) => `val/${key}`)].map((key) => chart(key, series));
  byId("charts").replaceChildren(...charts.filter(Boolean));
  byId("legend").replaceChildren(...series.map(({ name, colour }) => {
    const key = element("b", {}, `● ${name}`);
    key.style.color = colour;
    return key;
  }));
}

function typedSettings() {
  return Object.fromEntries(byId("settings").value.split("\n").filter((line) => line.trim()).map((line) => {
    const at = line.indexOf("=");
    if (at < 1) throw new Error(`'${line}' is not a setting: write key=value`);
    return [line.slice(0, at).trim(), line.slice(at + 1).trim()];
  }));
}

let sent = {}; // the last upload, which a refused request can use again

byId("new-job").onsubmit = action(async () => {
  const [files, plan, bar] = [[...byId("files").files], byId("plan").value, byId("upload")];
  const tuning = TASKS.includes(plan) && { task: plan, init: byId("init").value };
  const upload = sent.upload ?? (await json("/uploads", "POST")).upload;
  const request = { upload, name: byId("name").value || files[0].name, preset: tuning ? null : plan, settings: { ...tuning, ...typedSettings() } };
  await api("/plans", "POST", request);
  try {
    let done = 0;
    Object.assign(bar, { hidden: false, max: files.reduce((sum, file) => sum + file.size, 1) });
    for (const file of sent.upload ? [] : files) {
      await put(`/uploads/${upload}/${encodeURIComponent(file.name)}`, file, (loaded) => (bar.value = done + loaded));
      done += file.size;
    }
    sent = { upload };
    bar.removeAttribute("value");
    say("Checking the data…");
    const job = await json("/jobs", "POST", request);
    sent = {};
    compared.set(job.id, {});
    say([`Queued ${job.samples} samples.`, ...job.problems.map((problem) => `Skipped ${problem}`)].join("\n"));
  } finally {
    bar.hidden = true;
  }
  await refresh();
});
byId("files").onchange = () => (sent = {});
byId("plan").onchange = () => (byId("init-row").hidden = !TASKS.includes(byId("plan").value));

async function connect() {
  const { presets } = await json("/server");
  fill(byId("plan"), [...presets.map((name) => [name, `pretrain: ${name}`]), ...TASKS.map((task) => [task, `fine-tune: ${task}`])]);
  byId("sign-in").hidden = true;
  byId("workbench").hidden = false;
  for (let lost = false; ; await new Promise((wake) => setTimeout(wake, 1500))) {
    const failure = await refresh().then(() => null, (error) => error);
    if (failure || lost) say(failure ? `The server does not answer: ${failure.message}` : "", true);
    lost = Boolean(failure);
  }
}

byId("sign-in").onsubmit = action(() => (sessionStorage.setItem("token", byId("token").value.trim()), connect()));
connect().catch(() => (byId("sign-in").hidden = false));
