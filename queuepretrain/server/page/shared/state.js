// What the whole page knows, and how a change of it reaches the screen.

export const app = { server: null, jobs: null, offline: false, refusedToken: false, notice: "", draw: () => {} };

let isDue = false;

export function changed() {
  if (isDue) return;
  isDue = true;
  queueMicrotask(() => {
    isDue = false;
    app.draw();
  });
}

export function set(target, changes) {
  Object.assign(target, changes);
  changed();
}

const resources = new Map();

// {value, error, loading}, fetched again when `version` changes. The last value stays until the next has come.
export function resource(key, version, load) {
  if (!resources.has(key)) resources.set(key, {});
  const held = resources.get(key);
  const mark = JSON.stringify([version]);
  if (held.mark !== mark) {
    Object.assign(held, { mark, loading: true });
    const isCurrent = () => held.mark === mark && resources.get(key) === held;
    const settle = (outcome) => isCurrent() && set(held, { ...outcome, loading: false });
    load(isCurrent).then(
      (value) => settle({ value, error: null }),
      (error) => settle({ value: undefined, error }),
    );
  }
  return held;
}

// So that they are asked for again.
export function forgetFailures() {
  for (const [key, held] of resources) if (held.error) resources.delete(key);
  changed();
}

export const jobWithId = (id) => app.jobs.find((job) => job.id === id);
