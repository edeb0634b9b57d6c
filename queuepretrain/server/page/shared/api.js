// Calls to the server. A failure is an Error in the server's words, with its `status` if there was a reply.

import { app, set } from "./state.js";

const authorization = () => `Bearer ${sessionStorage.getItem("token")}`;

function refusal(status, detail) {
  if (status === 401) set(app, { server: null, refusedToken: true });
  return Object.assign(new Error(detail ?? `the server failed (${status})`), { status });
}

export async function call(path, method = "GET", body = undefined, signal = undefined) {
  const isJson = body && !(body instanceof FormData);
  const headers = { Authorization: authorization(), ...(isJson && { "Content-Type": "application/json" }) };
  const request = { method, headers, signal, body: isJson ? JSON.stringify(body) : body };
  const response = await fetch(`api${path}`, request).catch(() => {
    const cause = body instanceof FormData ? ", or the picture has changed on disk and must be chosen again" : "";
    throw new Error(`the server does not answer${cause}`);
  });
  if (response.ok) return response;
  throw refusal(response.status, (await response.json().catch(() => ({}))).detail);
}

export const json = async (...request) => (await call(...request)).json();
export const text = async (...request) => (await call(...request)).text();

export function form(fields) {
  const data = new FormData();
  for (const [name, values] of Object.entries(fields)) for (const value of [values].flat()) data.append(name, value);
  return data;
}

// fetch reports no upload progress.
export function put(path, blob, signal, onProgress) {
  return new Promise((resolve, reject) => {
    signal.throwIfAborted();
    const request = new XMLHttpRequest();
    request.open("PUT", `api${path}`);
    request.responseType = "json";
    request.setRequestHeader("Authorization", authorization());
    request.upload.onprogress = (event) => onProgress(event.loaded);
    request.onload = () =>
      request.status === 200 ? resolve() : reject(refusal(request.status, request.response?.detail));
    request.onerror = request.onabort = () => reject(new Error("the upload broke off"));
    signal.addEventListener("abort", () => request.abort());
    request.send(blob);
  });
}

let asked = 0;
let answered = 0;

export async function refreshJobs() {
  const turn = ++asked;
  const jobs = await json("/jobs");
  if (turn < answered) return; // a slow reply must not bring back an older state
  answered = turn;
  if (JSON.stringify(jobs) !== JSON.stringify(app.jobs)) set(app, { jobs });
}

export function save(blob, name) {
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(blob), download: name });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}
