// Trying a finished model. Each job has the tools that fit it, and each tool has its own inputs and its own result.

import { call, form, json } from "../shared/api.js";
import { h } from "../shared/dom.js";
import { dropTarget, field, filePicker, problem, waiting } from "../shared/parts.js";
import { changed, set } from "../shared/state.js";
import { title } from "../shared/words.js";
import { answerView, LOWEST_SCORE, matchesView } from "./answers.js";

const MATCHES = 12;

function labelsIn(words) {
  const labels = [
    ...new Set(
      words
        .split(/[,，、]/)
        .map((label) => label.trim())
        .filter(Boolean),
    ),
  ];
  if (labels.length < 2)
    throw new Error("give at least two labels, with commas between them: the model chooses among them");
  return labels;
}

// `words` labels its text input, and `fields` are what its call sends beside any picture.
const TOOLS = {
  search_by_text: {
    name: "Search by words",
    words: "Words to search for",
    go: "Search",
    isSearch: true,
    fields: (text) => ({ text }),
  },
  search_by_image: { name: "Search by picture", takesPicture: true, isSearch: true },
  label: {
    name: "Label a picture",
    takesPicture: true,
    words: "Labels, with commas between them",
    go: "Choose a label",
    fields: (words) => ({ labels: labelsIn(words) }),
  },
  caption: { name: "Write a caption", takesPicture: true },
  classification: { name: "Classify a picture", takesPicture: true },
  multilabel: { name: "Tag a picture", takesPicture: true },
  detection: { name: "Find objects", takesPicture: true, fields: () => ({ min_score: LOWEST_SCORE }) },
  segmentation: { name: "Segment a picture", takesPicture: true },
  vqa: {
    name: "Ask about a picture",
    takesPicture: true,
    words: "Question",
    go: "Ask",
    fields: (question) => ({ question }),
  },
};

const trials = new Map(); // by job and tool
const chosenTools = new Map(); // by job

// Browsers cannot show TIFF or HEIC, and the server also turns a picture as the model saw it.
async function shownPicture(file) {
  const response = await call("/pictures", "POST", form({ image: file }));
  return {
    picture: URL.createObjectURL(await response.blob()),
    size: response.headers.get("X-Size")?.split(" ").map(Number),
  };
}

async function search(job, fields) {
  const matches = await json(`/jobs/${job.id}/search`, "POST", form({ ...fields, top: MATCHES }));
  return Promise.all(
    matches.map(async (match) => {
      const picture = URL.createObjectURL(await (await call(`/jobs/${job.id}/images/${match.row}`)).blob());
      return { ...match, picture };
    }),
  );
}

async function ask(job, tool, { file, words }) {
  if (tool.takesPicture && !file) throw new Error("choose a picture first");
  if (tool.words && !words.trim()) throw new Error(`fill in “${tool.words}” first`);
  const fields = tool.fields?.(words.trim());
  const query = [file?.name, tool.words && `“${words.trim()}”`].filter(Boolean).join(" with ");
  const shown = file && (await shownPicture(file));
  if (tool.isSearch) return { query, shown, matches: await search(job, file ? { image: file } : fields) };
  const [answer] = await json(`/jobs/${job.id}/predict`, "POST", form({ images: file, ...fields }));
  return { query, shown, answer };
}

async function run(job, tool, trial) {
  for (const old of [trial.result?.shown, ...(trial.result?.matches ?? [])]) if (old) URL.revokeObjectURL(old.picture);
  const turn = {};
  set(trial, { turn, result: null, error: null });
  const outcome = await ask(job, tool, trial).then(
    (result) => ({ result }),
    (error) => ({ error }),
  );
  if (trial.turn === turn) set(trial, { ...outcome, turn: null });
}

function inputs(job, tool, trial) {
  function onFiles([file]) {
    if (!file) return;
    set(trial, { file, result: null, error: null });
    if (!tool.words || trial.words.trim()) run(job, tool, trial);
  }
  const onsubmit = (event) => (event.preventDefault(), run(job, tool, trial));
  const oninput = (event) => (trial.words = event.target.value);
  return h(
    "form.stack",
    { onsubmit, "aria-label": tool.name },
    tool.takesPicture &&
      h(
        "div.drop.small",
        dropTarget((transfer) => onFiles(transfer.files)),
        h("p", trial.file?.name ?? "Drop a picture here"),
        filePicker("Choose a picture", {}, onFiles),
      ),
    tool.words &&
      h("div.ask", field(tool.words, h("input", { value: trial.words, oninput })), h("button.primary", tool.go)),
    tool.isSearch && h("small", "It looks through this job's own pictures."),
  );
}

function resultView(job, trial) {
  const { query, shown, answer, matches } = trial.result;
  return h(
    "section.stack.result",
    { "aria-label": "Result" },
    h("h2", `${title(job)} on ${query}`),
    matches ? matchesView(matches, shown) : answerView(answer, shown, job, trial),
  );
}

export function trialView(job) {
  const offered = Object.keys(TOOLS).filter((key) => job.model.can.includes(key));
  const key = chosenTools.get(job.id) ?? (offered.includes("caption") ? "caption" : offered[0]);
  if (!trials.has(`${job.id} ${key}`)) trials.set(`${job.id} ${key}`, { words: "" });
  const [tool, trial] = [TOOLS[key], trials.get(`${job.id} ${key}`)];
  const choice = (one) =>
    h(
      "label",
      { key: one },
      h("input", {
        type: "radio",
        name: "tool",
        checked: one === key,
        onchange: () => (chosenTools.set(job.id, one), changed()),
      }),
      TOOLS[one].name,
    );
  return h(
    "section.card",
    offered.length > 1 && h("div.tools", { role: "radiogroup", "aria-label": "Tool" }, offered.map(choice)),
    h(
      "div.stack",
      { key },
      inputs(job, tool, trial),
      trial.turn &&
        waiting(tool.isSearch ? "Searching. The first search also looks at every picture…" : "Asking the model…"),
      trial.error && problem(trial.error.message),
      trial.result && resultView(job, trial),
    ),
  );
}
