// A job's state, and the buttons that change it.

import { call, refreshJobs } from "../shared/api.js";
import { h } from "../shared/dom.js";
import { button } from "../shared/parts.js";
import { app, changed, set } from "../shared/state.js";
import { duration, isActive, number, secondsLeft, title } from "../shared/words.js";

const SETTLING_MS = 600;
const busy = new Map(); // a job's id -> what is being done to it
const doneAt = new Map();

async function act(job, doing, path, method) {
  busy.set(job.id, doing);
  set(app, { notice: "" });
  const isDone = await call(`/jobs/${job.id}${path}`, method).then(
    () => true,
    (error) => set(app, { notice: `${title(job)}: ${error.message}` }),
  );
  if (isDone && method === "DELETE") location.hash = "#/jobs";
  await refreshJobs().catch(() => {});
  busy.delete(job.id);
  doneAt.set(job.id, performance.now());
  changed();
}

// One button that keeps the focus. The second half of a double press would otherwise undo the first.
export function cancelOrResume(job) {
  if (job.state === "finished") return null;
  const [words, doing, path] = isActive(job) ? ["Cancel", "Stopping…", "/cancel"] : ["Resume", "Resuming…", "/retry"];
  const isEcho = (event) => event.detail > 1 || performance.now() - (doneAt.get(job.id) ?? -Infinity) < SETTLING_MS;
  return button(
    "",
    busy.get(job.id) || words,
    (event) => isEcho(event) || act(job, doing, path, "POST"),
    busy.has(job.id),
  );
}

export function deleteButton(job) {
  function onPress() {
    const needing = app.jobs.filter((other) => other.needs.includes(job.id) && other.state !== "finished");
    const [waiting, names] = [needing.find(isActive), needing.map(title).join(" and ")];
    if (waiting)
      return set(app, { notice: `${title(waiting)} needs this job's model. Wait for it to finish, or cancel it.` });
    const warning = names && `\n\n${names} can then never be resumed, since it needs this job's model.`;
    if (confirm(`Delete ${title(job)}, with its data and its model?${warning}`))
      act(job, "", `?force=${Boolean(names)}`, "DELETE");
  }
  return button(".danger", "Delete", onPress, busy.has(job.id));
}

export const badge = (job) => h("span.badge", { class: job.state }, job.state);

export function progress(job) {
  if (job.state === "finished") return null;
  const left = job.state === "running" && secondsLeft(job);
  const ahead = app.jobs.filter(
    (other) => other.state === "running" || (other.state === "queued" && other.number < job.number),
  ).length;
  let words = `Step ${number(job.step)} of ${number(job.steps)}${left ? `, about ${duration(left)} left` : ""}`;
  if (job.state === "queued" && ahead) words = `Waiting, with ${ahead} ahead`;
  if (job.state === "running" && !job.step) words = "Getting ready";
  if (job.state === "running" && job.step >= job.steps) words = "Scoring and saving";
  return h(
    "div.progress",
    h("progress", { max: job.steps, value: job.step, "aria-label": `Progress of ${title(job)}` }),
    h("small", words),
  );
}
