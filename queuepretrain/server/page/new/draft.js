// The job that is being put together, and its start.

import { json, refreshJobs } from "../shared/api.js";
import { app, set } from "../shared/state.js";
import { goalOf, plansFor, settingsOf } from "./goals.js";
import { forget, isCurrent, readWith, settled, sync, upload, useDataOf } from "./upload.js";

export const READING_OPTIONS = [
  ["data.train", "Train on", "A table, an annotation file or a folder"],
  ["data.val", "Score on", "Default: its own validation part, or a slice"],
  ["data.image_column", "Picture column"],
  ["data.text_column", "Caption column"],
  ["data.label_column", "Label column"],
  ["data.encoding", "Text encoding", "Default: utf-8. Excel on Windows writes cp1252"],
];

const PAUSE_MS = 700;

const blank = () => ({
  goal: "",
  picks: {},
  name: "",
  epochs: "",
  typed: "",
  showsSettings: false,
  options: {},
  isStarting: false,
  error: null,
});
export const draft = blank();

export const resetDraft = () => set(draft, blank());

// The default uses the files as they were meant. Training without a table that was refused is never it.
export function chosenPlan(plans = plansFor(upload.reading, draft.picks)) {
  const usable = plans.filter(({ lacks }) => !lacks);
  const isMeant = ({ data }) => data === upload.reading.kinds[0] && !upload.reading.likeliest_refusal;
  return usable.find(({ id }) => id === draft.goal) ?? usable.find(isMeant);
}

const typedLines = () =>
  draft.typed
    .split("\n")
    .map((line) => line.trim())
    .filter(Boolean);
const pairOf = (line) => line.match(/^([^=]+?)\s*=\s*(.*)$/)?.slice(1);

function applyDataSettings() {
  const typed = typedLines()
    .map(pairOf)
    .filter((pair) => pair?.[0].startsWith("data."));
  const options = Object.entries(draft.options).map(([key, value]) => [key, String(value).trim()]);
  readWith(Object.fromEntries([...options, ...typed].filter(([, value]) => value)));
}

let pause;

export function applyAfterTyping() {
  clearTimeout(pause);
  pause = setTimeout(() => draft.isStarting || applyDataSettings(), PAUSE_MS);
}

export function defaultName() {
  const table = upload.settings["data.train"] ?? upload.reading?.tables.find((name) => upload.items.has(name));
  const [[key, item]] = upload.items;
  const earlier = app.jobs.find((job) => job.id === item.job)?.name;
  return (earlier || table || key.replace(/\/$/, "") || "pictures").slice(0, 200);
}

export function requestFor(plan) {
  const odd = typedLines().find((line) => !pairOf(line));
  if (odd) throw new Error(`'${odd}' is not a setting: write key=value`);
  const length = draft.epochs && { "train.epochs": draft.epochs };
  const settings = {
    ...upload.settings,
    ...settingsOf(plan),
    ...length,
    ...Object.fromEntries(typedLines().map(pairOf)),
  };
  return { upload: upload.id, preset: plan.preset?.name, settings };
}

export async function start() {
  const goal = chosenPlan().id;
  set(draft, { isStarting: true, error: null });
  try {
    if (!(await isCurrent()))
      throw new Error(
        "a file has changed on your disk, so nothing was started. Look at what is read now, and then start",
      );
    applyDataSettings();
    await settled();
    const job = await queue(goal).catch(async (error) => {
      if (error.status !== 404) throw error;
      await sync(); // the upload has expired, and is sent again
      return queue(goal);
    });
    await refreshJobs().catch(() => app.jobs.unshift(job));
    forget();
    resetDraft();
    if (location.hash === "#/new") location.hash = `#/jobs/${job.id}`;
  } catch (error) {
    set(draft, { isStarting: false, error });
  }
}

async function queue(goal) {
  const plan = upload.reading && chosenPlan();
  if (plan?.id !== goal) throw upload.error ?? new Error("the files no longer fit that plan");
  return json("/jobs", "POST", { ...requestFor(plan), name: draft.name.trim() || defaultName(), evaluate: true });
}

// A new draft with a job's data and settings.
export function trainAgain(job) {
  const { task, init, "teacher.model": teacher, "train.epochs": epochs, ...rest } = job.settings;
  const isOption = ([key]) => READING_OPTIONS.some(([option]) => option === key);
  const given = Object.entries(rest).filter(([key, value]) => value != null && key !== "data.captions");
  set(draft, {
    ...blank(),
    goal: goalOf(job),
    picks: { [goalOf(job)]: { preset: job.preset, start: init, teacher } },
    epochs: String(epochs ?? ""),
    showsSettings: !given.every(isOption),
    options: Object.fromEntries(given.filter(isOption)),
    typed: given
      .filter((pair) => !isOption(pair))
      .map(([key, value]) => `${key}=${value}`)
      .join("\n"),
  });
  useDataOf(job, {});
  applyDataSettings();
  location.hash = "#/new";
}
