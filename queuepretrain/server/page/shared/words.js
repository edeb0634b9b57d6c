// Numbers, times and names as people read them.

const METRICS = {
  mean_recall: {
    name: "Mean recall",
    scale: 1,
    about: "how often the right picture or text is among the first 1, 5 and 10",
  },
  map: { name: "mAP", scale: 100, about: "mean average precision" },
  miou: { name: "Mean IoU", scale: 100, about: "how well the predicted regions overlap the true ones" },
  teacher_cosine: {
    name: "Likeness to its teacher",
    scale: 100,
    about: "the cosine between its vector and its teacher's for a picture",
  },
  accuracy: { name: "Accuracy", scale: 100, about: "the share of right answers" },
};
const TASKS = {
  contrastive: "Search model",
  adapt: "Adapted model",
  coca: "Captioner",
  clicks: "Search model from clicks",
  classification: "Classifier",
  multilabel: "Tagger",
  detection: "Detector",
  segmentation: "Segmenter",
  vqa: "Question answerer",
};

export const METRIC_KEYS = Object.keys(METRICS);
export const metric = (key) => METRICS[key] ?? { name: key.replaceAll("_", " "), scale: 100, about: "" };
export const mainMetric = (job) => METRIC_KEYS.find((key) => key in job.metrics);
export const percent = (key, value) => `${(value * metric(key).scale).toFixed(1)}%`;

export const number = (value) => value.toLocaleString("en");
export const count = (value, one, many = `${one}s`) => `${number(value)} ${value === 1 ? one : many}`;

export function bytes(size) {
  const step = Math.min(4, Math.floor(Math.log(size || 1) / Math.log(1024)));
  return step ? `${Number((size / 1024 ** step).toPrecision(3))} ${" KMGT"[step]}B` : count(size, "byte");
}

export function duration(seconds) {
  if (seconds < 55) return `${Math.max(5, Math.round(seconds / 5) * 5)} seconds`;
  if (seconds < 5400) return count(Math.round(Number((seconds / 60).toPrecision(2))), "minute");
  return seconds < 172_800
    ? count(Number((seconds / 3600).toPrecision(2)), "hour")
    : count(Math.round(seconds / 86_400), "day");
}

export const moment = (seconds) =>
  new Date(seconds * 1000).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

// The server's messages start in lower case. One that starts with a file's or a setting's name stays as it is.
export function sentence(message) {
  const text = /^[a-z]+ (?!holds|has|is a|does)/.test(message) ? message[0].toUpperCase() + message.slice(1) : message;
  return /[.?!]$/.test(text) ? text : `${text}.`;
}

// The number tells jobs of one name apart.
export const title = (job) => `#${job.number} ${job.name || "Unnamed"}`;
export const kindOf = (job) =>
  [job.settings["teacher.model"] ? "Taught model" : (TASKS[job.task] ?? job.task), job.preset]
    .filter(Boolean)
    .join(", ");
export const isActive = (job) => job.state === "queued" || job.state === "running";
export const secondsLeft = (job) => (job.seconds_a_step ? (job.steps - job.step) * job.seconds_a_step : null);
export const fileName = (job, ending) =>
  `${job.number}-${job.name.replace(/[^\p{L}\p{N}]+/gu, "-").slice(0, 50) || "job"}-${ending}`;
