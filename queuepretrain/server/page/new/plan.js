// Choosing among the plans that fit the data, with a time for the chosen one.

import { json } from "../shared/api.js";
import { h } from "../shared/dom.js";
import { button, field, problem, select, waiting } from "../shared/parts.js";
import { app, resource, set } from "../shared/state.js";
import { count, duration, isActive, secondsLeft } from "../shared/words.js";
import { applyAfterTyping, defaultName, draft, requestFor, start } from "./draft.js";
import { staleItems, upload } from "./upload.js";

const TYPING_MS = 300;

function typing(key) {
  function oninput(event) {
    set(draft, { [key]: event.target.value, error: null });
    applyAfterTyping();
  }
  return { value: draft[key], oninput };
}

function goalCard({ id, name, about, lacks }, chosen) {
  const onchange = () => set(draft, { goal: id, error: null });
  return h(
    "label.goal",
    { key: id },
    h("input", { type: "radio", name: "goal", checked: id === chosen?.id, disabled: Boolean(lacks), onchange }),
    h("span", h("b", name), h("small", lacks ? `It needs ${lacks}.` : about)),
  );
}

function choices(plan) {
  const picker = (key, options, value) =>
    select(options, value, (picked) => {
      set(draft, { error: null, picks: { ...draft.picks, [plan.id]: { ...draft.picks[plan.id], [key]: picked } } });
    });
  const { preset, presets, teachers } = plan;
  const towers = preset && !preset.init && !plan.start && preset.image_model;
  return h(
    "div.fields.choices",
    teachers &&
      field(
        "Teacher",
        picker("teacher", teachers, plan.teacher),
        plan.data.kind === "pairs" && "Rows with no caption are used too.",
      ),
    presets.length > 0 &&
      field(
        "Preset",
        picker(
          "preset",
          presets.map(({ name }) => [name, name]),
          preset.name,
        ),
        towers,
      ),
    field(
      "Start from",
      picker("start", plan.starts, plan.start),
      plan.start === "random" && "This needs far more data than a trained start.",
    ),
    field(
      "Passes over the data",
      h("input", { inputmode: "decimal", placeholder: "The plan's own", ...typing("epochs") }),
    ),
    field("Name", h("input", { maxlength: 200, placeholder: defaultName(), ...typing("name") })),
  );
}

function queueWords() {
  const ahead = app.jobs.filter(isActive);
  const left = ahead.length === 1 && secondsLeft(ahead[0]);
  return ahead.length
    ? ` It waits for ${count(ahead.length, "job")}${left ? `, with about ${duration(left)} left` : ""}.`
    : "";
}

// It also shows a mistake in the settings, while they are typed.
function estimateView(plan) {
  const timed = app.jobs.filter((job) => job.seconds_a_step).length;
  const version = [
    upload.version,
    plan.id,
    plan.preset,
    plan.start,
    plan.teacher,
    draft.epochs,
    draft.typed,
    timed,
    app.jobs.some(isActive),
  ];
  const held = resource("estimate", version, async (isCurrent) => {
    await new Promise((wake) => setTimeout(wake, TYPING_MS));
    return isCurrent() && json("/estimates", "POST", requestFor(plan));
  });
  if (held.loading || upload.phase) return waiting("Estimating the time…");
  if (held.error)
    return [404, 409].includes(held.error.status)
      ? h("p.quiet", "There is no estimate of the time.")
      : problem(held.error.message);
  const { steps, seconds, basis, downloads } = held.value;
  const source = {
    job: "From the speed of an earlier job.",
    machine: "From a short timing of this machine, so it is rough.",
  };
  return h(
    "p.estimate",
    { role: "status" },
    h("b", seconds ? `About ${duration(seconds)}` : "No time yet"),
    ` for ${count(steps, "step")}`,
    h(
      "small",
      source[basis] ?? "It comes once the running job has shown its speed.",
      downloads && " A published model is downloaded first.",
      queueWords(),
    ),
  );
}

export function planView(plans, plan) {
  const goals = h(
    "div.goals",
    { role: "radiogroup", "aria-label": "Goal" },
    plans.map((one) => goalCard(one, plan)),
  );
  if (!plan) return [goals];
  const settings = h("textarea", {
    rows: 3,
    placeholder: "train.batch_size=16",
    spellcheck: "false",
    autocapitalize: "off",
    ...typing("typed"),
  });
  const status = draft.isStarting
    ? waiting("Checking the data and the model…")
    : draft.error
      ? problem(draft.error.message)
      : estimateView(plan);
  return [
    goals,
    choices(plan),
    h(
      "details",
      { open: draft.showsSettings },
      h("summary", "More settings"),
      field("Settings", settings, "One key=value a line. A job's Settings tab lists the keys."),
    ),
    h("div.launch", status, button(".primary", "Start training", start, draft.isStarting || staleItems().length > 0)),
  ];
}
