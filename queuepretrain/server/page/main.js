// Signing in, the choice of view, and keeping the list of jobs fresh.

import { jobView } from "./jobs/job.js";
import { listView } from "./jobs/list.js";
import { newJobView } from "./new/view.js";
import { json, refreshJobs } from "./shared/api.js";
import { h, render } from "./shared/dom.js";
import { button, field, problem, waiting } from "./shared/parts.js";
import { app, changed, forgetFailures, set } from "./shared/state.js";
import { isActive, sentence } from "./shared/words.js";

const POLL_MS = { busy: 1000, idle: 3000 };
const signIn = { token: "", error: "", isTrying: false };
let shown = "";

async function connect() {
  set(signIn, { isTrying: true, error: "" });
  try {
    const server = await json("/server");
    await refreshJobs();
    if (!location.hash) location.replace(app.jobs.length ? "#/jobs" : "#/new");
    set(app, { server, refusedToken: false, offline: false });
    forgetFailures();
  } catch (error) {
    if (error.status !== 401) signIn.error = error.message;
  }
  set(signIn, { isTrying: false, token: "" });
}

function signInView() {
  function onsubmit(event) {
    event.preventDefault();
    sessionStorage.setItem(
      "token",
      signIn.token
        .trim()
        .replace(/^.*QUEUEPRETRAIN_TOKEN=/, "")
        .replace(/[^ -~]/g, "?"),
    );
    app.refusedToken = false;
    connect();
  }
  const oninput = (event) => (signIn.token = event.target.value);
  return h(
    "form.card.narrow",
    { onsubmit },
    h("h1", { tabindex: -1 }, "Sign in"),
    field(
      "Token",
      h("input", { type: "password", required: true, autocomplete: "off", value: signIn.token, oninput }),
      "The server prints it when it starts.",
    ),
    app.refusedToken && problem("The server does not accept that token. It may have changed: enter the current one."),
    signIn.error && problem(signIn.error),
    signIn.isTrying ? waiting("Connecting…") : h("button.primary", "Sign in"),
  );
}

function signOut() {
  sessionStorage.removeItem("token");
  location.reload();
}

function header(place) {
  const link = (href, words, isCurrent) => h("a", { href, "aria-current": isCurrent && "page" }, words);
  return h(
    "header",
    h("span.brand", "queuepretrain"),
    h(
      "nav",
      { "aria-label": "Main" },
      app.server && [link("#/jobs", "Jobs", place !== "new"), link("#/new", "New job", place === "new")],
      link("docs/", "API", false),
      app.server && button(".link", "Sign out", signOut),
    ),
  );
}

app.draw = () => {
  const [, place, id, tab] = location.hash.split("/");
  const key = app.server ? `${place} ${id}` : "sign in";
  const view = !app.server ? signInView() : place === "new" ? newJobView() : id ? jobView(id, tab) : listView();
  render(
    document.getElementById("app"),
    header(place),
    app.server &&
      app.offline &&
      h(
        "p.note.warning.banner",
        { role: "status" },
        "The server does not answer. This page will catch up when it is back.",
      ),
    app.notice &&
      h(
        "div.note.bad.banner",
        { role: "alert" },
        h("p", sentence(app.notice)),
        button("", "Close", () => set(app, { notice: "" })),
      ),
    h("main", { key }, view),
  );
  const heading = document.querySelector("h1");
  document.title = `${heading.textContent} · queuepretrain`;
  if (key !== shown) {
    (document.querySelector("[type=password]") ?? heading).focus({ preventScroll: true }); // what had the focus has gone with the last view
    scrollTo(0, 0);
  }
  shown = key;
};

async function poll() {
  if (app.server && !document.hidden) {
    changed(); // a log may have grown, though no job has changed
    const offline = await refreshJobs().then(
      () => false,
      (error) => error.status !== 401,
    );
    if (offline) set(app, { offline });
    else if (app.offline) await connect(); // it may have come back with other presets
  }
  setTimeout(poll, app.offline || app.jobs?.some(isActive) ? POLL_MS.busy : POLL_MS.idle);
}

addEventListener("hashchange", () => set(app, { notice: "" }));
for (const name of ["dragover", "drop"]) addEventListener(name, (event) => event.preventDefault()); // or a stray drop leaves the page
if (sessionStorage.getItem("token")) connect();
changed();
poll();
