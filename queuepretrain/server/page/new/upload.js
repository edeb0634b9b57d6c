// Keeps the server's upload the same as the list of files on the page, and has it read after every change.

import { call, json, put } from "../shared/api.js";
import { app, changed, set } from "../shared/state.js";
import { bytes, title } from "../shared/words.js";
import { current, itemOf, itemsOnServer, withSources } from "./files.js";

const REUSED = "job"; // the server's name for an earlier job's data in an upload

const blank = () => ({ id: null, items: new Map(), settings: {}, phase: "", reading: null, version: 0, error: null });
export const upload = blank(); // its phase is "sending", "reading", or ""

let turn = new AbortController();
let work = Promise.resolve();

export const settled = () => work;
export const staleItems = () => [...upload.items.values()].filter((item) => item.isStale);

export function add(sources) {
  const items = withSources(upload.items, sources);
  if (items.size) sync({ items, reading: null });
}

export function remove(key) {
  upload.items.delete(key);
  if (upload.items.size) sync({ reading: null });
  else discard();
}

export function readWith(settings) {
  if (JSON.stringify(settings) === JSON.stringify(upload.settings)) return;
  if (upload.items.size) sync({ settings });
  else upload.settings = settings;
}

// Files that are on the server already: those of a job, or of an upload that was left.
export function useDataOf(job, settings) {
  discard();
  const item = { label: `The data of ${title(job)}`, job: job.id, sources: [], parts: [{ name: REUSED }] };
  sync({ items: new Map([[REUSED, item]]), settings });
}

export function takeUp({ upload: id, files }) {
  discard();
  sync({ id, items: itemsOnServer(files) });
}

// After it has become a job.
export function forget() {
  turn.abort();
  set(upload, { ...blank(), version: upload.version + 1 });
}

export function discard() {
  if (upload.id) call(`/uploads/${upload.id}`, "DELETE").catch(() => {}); // it would expire anyway
  forget();
}

// Whether the files on disk are still those that were sent. Changed ones are sent again, if the browser allows it.
export async function isCurrent() {
  let hasChanged = false;
  for (const [key, item] of upload.items) {
    const sources = await current(item.sources);
    if (upload.items.get(key) !== item) return false;
    if (!sources) set(item, { isStale: true });
    else if (sources !== item.sources) upload.items.set(key, itemOf(key, sources));
    hasChanged ||= Boolean(sources) && sources !== item.sources;
  }
  if (hasChanged && !staleItems().length) sync({ reading: null });
  return !hasChanged && !staleItems().length;
}

// Whatever is under way is for an older list of files, and is dropped.
export function sync(changes = {}) {
  turn.abort();
  const { signal } = (turn = new AbortController());
  set(upload, { ...changes, phase: "sending", error: null });
  work = work
    .then(() => sendAndRead(signal))
    .then(
      (reading) => signal.aborted || set(upload, { reading, phase: "", version: upload.version + 1 }),
      async (error) => {
        if (signal.aborted) return;
        set(upload, { phase: "", error });
        if (!error.status) await isCurrent(); // a file that changes while it is sent breaks the upload off
      },
    );
  return work;
}

async function sendAndRead(signal) {
  signal.throwIfAborted();
  const items = [...upload.items.values()];
  const [size, limit] = [items.reduce((sum, item) => sum + (item.size ?? 0), 0), app.server.limits.upload_gb * 2 ** 30];
  if (size > limit)
    throw new Error(`these files take ${bytes(size)}, and this server accepts at most ${bytes(limit)} for a job`);
  const { upload: id, files } = await onServer(items, signal);
  const pathOf = (name) => `/uploads/${id}/${encodeURIComponent(name)}`;
  const wanted = new Set(items.flatMap((item) => item.parts.map(({ name }) => name)));
  async function removeOthers(present) {
    // The server shortens very long names, with a ~ in their middle.
    const isWanted = (name) =>
      wanted.has(name) || (name.includes("~") && [...wanted].some((one) => one.startsWith(name.split("~")[0])));
    for (const name of Object.keys(present)) if (!isWanted(name)) await call(pathOf(name), "DELETE", undefined, signal);
  }
  await removeOthers(files);
  for (const item of items.filter(({ sentTo, sources }) => sources.length && sentTo !== id))
    await send(item, id, pathOf, signal);
  await removeOthers((await json(`/uploads/${id}`, "GET", undefined, signal)).files); // one that was cut off may have just got there
  set(upload, { phase: "reading" });
  return json(`/uploads/${id}/reading`, "POST", { settings: upload.settings }, signal);
}

// A new upload, if there is none or it has expired.
async function onServer(items, signal) {
  const known =
    upload.id &&
    (await json(`/uploads/${upload.id}`, "GET", undefined, signal).catch((error) => {
      if (error.status !== 404) throw error;
    }));
  if (known) return known;
  const lost = items.find(({ sources, job }) => !sources.length && !job);
  if (lost) throw new Error(`${lost.label} is no longer on the server: remove it, and choose it again`);
  const job = items.find((item) => item.job)?.job;
  const fresh = await json(job ? `/uploads?job=${job}` : "/uploads", "POST", undefined, signal);
  upload.id = fresh.upload;
  return fresh;
}

async function send(item, id, pathOf, signal) {
  const total = item.parts.reduce((sum, { blob }) => sum + blob.size, 0) || 1;
  let done = 0;
  for (const { name, blob } of item.parts) {
    await put(pathOf(name), blob, signal, (loaded) => set(item, { progress: (done + loaded) / total }));
    done += blob.size;
  }
  item.sentTo = id;
  changed();
}
