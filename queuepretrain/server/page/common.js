// Elements and API calls. Text from users or the server only ever becomes text nodes.

export const byId = (id) => document.getElementById(id);
export const colour = (index) => `hsl(${(215 + index * 137.5) % 360} 70% 48%)`;

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const authorization = () => `Bearer ${sessionStorage.getItem("token")}`;

export async function api(path, method = "GET", body = undefined) {
  const isJson = body && !(body instanceof FormData);
  const headers = { Authorization: authorization(), ...(isJson && { "Content-Type": "application/json" }) };
  const response = await fetch(`api${path}`, { method, headers, body: isJson ? JSON.stringify(body) : body });
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({ detail: response.statusText }));
  throw Object.assign(new Error(detail), { status: response.status });
}

export const json = async (...call) => (await api(...call)).json();

// fetch reports no upload progress.
export function put(path, file, onProgress) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open("PUT", `api${path}`);
    request.responseType = "json";
    request.setRequestHeader("Authorization", authorization());
    request.upload.onprogress = (event) => onProgress(event.loaded);
    request.onload = () => (request.status === 200 ? resolve() : reject(new Error(request.response?.detail)));
    request.onerror = () => reject(new Error(`the upload of ${file.name} broke off`));
    request.send(file);
  });
}

export function say(text, failed = false) {
  Object.assign(byId("message"), { textContent: text, hidden: !text, className: failed ? "failed" : "" });
}

// An event handler that disables its button while it works, and shows its error.
export const action = (work) => async (event) => {
  event.preventDefault();
  const button = event.submitter ?? event.currentTarget;
  button.disabled = true;
  say("");
  try {
    await work();
  } catch (error) {
    say(error.message, true);
  }
  button.disabled = false;
};
