// What can be trained on each kind of data, with the presets, models and finished jobs that this server has now.
// A goal's choices are lists of [value, text], the default first.

import { app } from "../shared/state.js";
import { kindOf, title } from "../shared/words.js";

const OWN = ""; // no `init`: the preset's own towers

const presets = (objective) => app.server.about_presets.filter((preset) => preset.objective === objective);
const jobsThat = (fits) =>
  app.jobs
    .filter((job) => job.model && fits(job.model.can))
    .map((job) => [job.id, `${title(job)} (${kindOf(job).toLowerCase()})`]);
const named = (names) => [...new Set(names.filter(Boolean))].map((name) => [name, name]);
const matchesTexts = (can) => can.includes("search_by_text");

function ownTowersOr(jobs) {
  return (preset) => [[OWN, preset.init ?? (preset.pretrained ? "Its published towers" : "Random weights")], ...jobs()];
}

function tuning(task, name, about) {
  const starts = () => [
    ...jobsThat((can) => can.includes("embed")),
    ...named(app.server.models.encoders),
    ...jobsThat((can) => can.includes(task)),
    ["random", "Random weights"],
  ];
  return { id: task, kinds: [task], task, name, about, starts };
}

const GOALS = [
  {
    id: "adapt",
    kinds: ["pairs"],
    name: "Adapt a published model",
    about: "Search and label your pictures. It builds on all that the model knows already.",
    presets: () => presets("adapt"),
    starts: (preset) => [
      ...named([preset.init, ...app.server.models.init]),
      ...jobsThat((can) => matchesTexts(can) && !can.includes("caption")),
    ],
  },
  {
    id: "search",
    kinds: ["pairs"],
    name: "Train a search model",
    about: "Every layer learns from your pairs. It is also a good start for a classifier or a detector.",
    presets: () => presets("contrastive").filter((preset) => !preset.teacher),
    starts: ownTowersOr(() => jobsThat((can) => can.includes("embed") && !can.includes("caption"))),
  },
  {
    id: "teach",
    kinds: ["pairs", "images"],
    name: "Teach a small model",
    about: "A fast model learns from a larger one, on your pictures with or without captions.",
    presets: () =>
      presets("contrastive").toSorted(
        (a, b) => Boolean(b.teacher) - Boolean(a.teacher) || (b.name === "tiny") - (a.name === "tiny"),
      ),
    starts: ownTowersOr(() => jobsThat((can) => can.includes("embed") && !can.includes("caption"))),
    teachers: (preset) => [
      ...named([preset.teacher, ...app.server.models.teachers]),
      ...jobsThat((can) => can.includes("embed")),
    ],
    needs: "a teacher: a finished search model, or a published model that this server offers",
  },
  {
    id: "caption",
    kinds: ["pairs"],
    name: "Write captions",
    about: "One model describes new pictures and searches them too.",
    presets: () => presets("coca"),
    starts: ownTowersOr(() => jobsThat((can) => can.includes("caption"))),
  },
  {
    id: "clicks",
    kinds: ["clicks"],
    name: "Learn from clicks",
    about: "A search model that ranks as your users click.",
    presets: () => presets("clicks"),
    starts: ownTowersOr(() => jobsThat((can) => can.includes("embed") && !can.includes("caption"))),
  },
  tuning("classification", "Classify pictures", "One of your classes for each picture."),
  tuning("multilabel", "Tag pictures", "Any number of your labels for each picture."),
  tuning("detection", "Find objects", "A box and a class for each object."),
  tuning("segmentation", "Segment pictures", "A class for each pixel."),
  {
    ...tuning("vqa", "Answer questions", "One of the answers in your table, for a picture and a question."),
    starts: () => [...jobsThat((can) => can.includes("caption")), ...jobsThat((can) => can.includes("vqa"))],
    needs: "a finished job that writes captions, to start from",
  },
];

// The goal with its choices made: as the user picked, where that is still on offer, and else by default.
function planned(goal, data, picked) {
  const pick = (options, value) => (options.find(([one]) => one === value) ?? options[0])?.[0];
  const offered = goal.presets?.() ?? [];
  const preset = offered.find(({ name }) => name === picked.preset) ?? offered[0];
  if (goal.presets && !preset) return { ...goal, data, lacks: "a preset that this server does not offer" };
  const [starts, teachers] = [goal.starts(preset), goal.teachers?.(preset)];
  const lacks = !starts.length || teachers?.length === 0 ? goal.needs : null;
  const chosen = { preset, start: pick(starts, picked.start), teacher: teachers && pick(teachers, picked.teacher) };
  return { ...goal, data, lacks, presets: offered, starts, teachers, ...chosen };
}

// In the reading's order, which has the likeliest kind of data first. Those that cannot run here come last.
export function plansFor(reading, picks) {
  const fits = (goal, data) => goal.kinds.includes(data.kind) && !(goal.teachers && data.from_labels);
  const plans = reading.kinds.flatMap((data) =>
    GOALS.filter((goal) => fits(goal, data)).map((goal) => planned(goal, data, picks[goal.id] ?? {})),
  );
  const usable = plans.filter(({ lacks }) => !lacks);
  return [...usable, ...plans.filter(({ lacks, starts }) => lacks && (Array.isArray(starts) || !usable.length))];
}

export function settingsOf({ task, start, teacher, data }) {
  const teaching = teacher && { "teacher.model": teacher, ...(data.kind === "images" && { "data.captions": false }) };
  return { ...(task && { task }), ...(start && { init: start }), ...teaching };
}

export function goalOf(job) {
  const byObjective = { contrastive: job.settings["teacher.model"] ? "teach" : "search", coca: "caption" };
  return byObjective[job.task] ?? job.task;
}
