// A new job: the files, what was read from them, and then the plan.

import { call, json } from "../shared/api.js";
import { dataView } from "../shared/data.js";
import { h } from "../shared/dom.js";
import { button, dropTarget, field, filePicker, problem, waiting } from "../shared/parts.js";
import { app, resource, set } from "../shared/state.js";
import { bytes, moment, sentence } from "../shared/words.js";
import { applyAfterTyping, chosenPlan, draft, READING_OPTIONS, resetDraft } from "./draft.js";
import { chosen, dropped, itemsOnServer } from "./files.js";
import { plansFor } from "./goals.js";
import { planView } from "./plan.js";
import { add, discard, isCurrent, remove, staleItems, sync, takeUp, upload } from "./upload.js";

const KINDS = {
  pairs: "Pictures with captions",
  classification: "Classes",
  multilabel: "Several labels a picture",
  detection: "Boxes",
  segmentation: "Masks",
  vqa: "Questions",
  clicks: "A click log",
  images: "Pictures alone",
};
const PHASES = { sending: "Sending…", reading: "Reading…" };
const leftovers = { deleted: 0 };

// What comes and goes sits beside the heading, so that nothing moves under the pointer.
function step(number, name, beside, content) {
  return h(
    "section.card",
    { "aria-label": name },
    h("div.step-heading", h("h2", h("span.step", number), name), beside),
    content,
  );
}

const tell = (error) => set(app, { notice: error.message });

// Not while a job is being made of the files.
function change(work) {
  if (draft.isStarting) return;
  draft.error = null;
  work();
}

const addFiles = (files) => change(() => add(chosen(files)));

addEventListener("focus", () => upload.items.size && !upload.phase && isCurrent()); // back from mending a file

function itemRow([key, item]) {
  const isSending = upload.phase === "sending" && item.sources.length > 0 && item.sentTo !== upload.id;
  return h(
    "li",
    { key },
    h("span.name", item.label),
    isSending && h("progress", { max: 1, value: item.progress ?? 0, "aria-label": `Sending ${item.label}` }),
    item.isStale ? h("span.badge.failed", "changed") : item.size > 0 && h("span.quiet", bytes(item.size)),
    h(
      "button.link",
      { type: "button", "aria-label": `Remove ${item.label}`, onclick: () => change(() => remove(key)) },
      "Remove",
    ),
  );
}

function filesView() {
  const hasFiles = upload.items.size > 0;
  const stale = staleItems()
    .map(({ label }) => label)
    .join(", ");
  return [
    h(
      "div.drop",
      {
        class: hasFiles && "small",
        ...dropTarget((transfer) => dropped(transfer).then((sources) => change(() => add(sources)), tell)),
      },
      h("p", hasFiles ? "Drop more, or a new copy of a file" : "Drop files or folders here"),
      h(
        "div.row",
        filePicker("Choose files", { multiple: true }, addFiles),
        filePicker("Choose a folder", { webkitdirectory: true }, addFiles),
      ),
    ),
    hasFiles
      ? h("ul.files", [...upload.items].map(itemRow))
      : h(
          "ul.hints",
          h("li", h("b", "To search or caption:"), " a table of pictures and captions with its pictures, or shards."),
          h("li", h("b", "To classify:"), " a folder for each class, or a table with a label column."),
          h("li", h("b", "To find or segment objects:"), " a COCO, YOLO or Pascal VOC set, or pictures and masks."),
          h("li", h("b", "To teach a small model:"), " pictures alone. Any of these may be in a zip."),
        ),
    stale &&
      problem(
        `${stale} has changed on your disk, and the browser cannot read it again by itself. Choose it again, and only that is sent`,
      ),
  ];
}

function readingOptions() {
  const inputs = READING_OPTIONS.map(([key, label, hint]) => {
    const oninput = (event) => ((draft.options[key] = event.target.value), applyAfterTyping());
    const list = ["data.train", "data.val"].includes(key) && "tables";
    return field(
      [label, " ", h("code", key)],
      h("input", { value: draft.options[key] ?? "", list, oninput, autocapitalize: "off", spellcheck: "false" }),
      hint,
    );
  });
  return [
    h("div.fields", inputs),
    h(
      "datalist",
      { id: "tables" },
      upload.reading?.tables.map((value) => h("option", { value })),
    ),
  ];
}

function readingView(data) {
  const { reading, error, phase } = upload;
  const refusal = error?.message ?? reading?.refusals[reading.likeliest_refusal];
  const tryAgain = async () => (await isCurrent()) && sync();
  const others = Object.entries(reading?.refusals ?? {}).filter(([kind]) => kind !== reading.likeliest_refusal);
  return [
    phase && !data && h("p.quiet", "Every picture is opened, so a large set takes a while."),
    refusal && !staleItems().length && problem(refusal, button("", "Try again", tryAgain)),
    data && h("div.stack", { class: phase && "outdated" }, dataView(data)),
    h(
      "details",
      { open: /data\.(train|\w+_column|encoding)/.test(refusal ?? "") || Object.values(draft.options).some(Boolean) },
      h("summary", "Choose the table, its columns or its encoding"),
      readingOptions(),
    ),
    others.length > 0 &&
      h(
        "details",
        h("summary", "Expected another kind of data?"),
        h(
          "dl.reasons",
          others.map(([kind, why]) => [h("dt", KINDS[kind] ?? kind), h("dd", sentence(why))]),
        ),
      ),
  ];
}

function leftoversView() {
  const left =
    resource("uploads", [upload.version, leftovers.deleted, app.jobs.length], () => json("/uploads")).value ?? [];
  const counted = () => set(leftovers, { deleted: leftovers.deleted + 1 });
  const rows = left
    .filter((one) => one.upload !== upload.id && Object.keys(one.files).length)
    .map((one) =>
      h(
        "li",
        { key: one.upload },
        h(
          "span.name",
          [...itemsOnServer(one.files).values()]
            .slice(0, 4)
            .map(({ label }) => label)
            .join(", "),
          h("small", `${bytes(Object.values(one.files).reduce((a, b) => a + b))}, kept until ${moment(one.expires)}`),
        ),
        button(".link", "Use", () => change(() => takeUp(one))),
        button(".link", "Delete", () => call(`/uploads/${one.upload}`, "DELETE").catch(tell).then(counted)),
      ),
    );
  return (
    rows.length > 0 &&
    h("section.card", { "aria-label": "Unused uploads" }, h("h2", "Uploads that no job uses"), h("ul.files", rows))
  );
}

export function newJobView() {
  const plans = upload.reading ? plansFor(upload.reading, draft.picks) : [];
  const [plan, hasFiles] = [chosenPlan(plans), upload.items.size > 0];
  return [
    h("h1", { tabindex: -1 }, "New job"),
    step(
      1,
      "Your data",
      hasFiles && button(".link", "Start over", () => change(() => (discard(), resetDraft()))),
      filesView(),
    ),
    hasFiles &&
      step(
        2,
        "What was read",
        upload.phase && waiting(PHASES[upload.phase]),
        readingView(plan?.data ?? (!upload.reading?.likeliest_refusal && upload.reading?.kinds[0])),
      ),
    plans.length > 0 && step(3, "What to train", null, planView(plans, plan)),
    !hasFiles && leftoversView(),
  ];
}
