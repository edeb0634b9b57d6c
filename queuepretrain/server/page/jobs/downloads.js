// A finished model in each format that it has, and what that holds.

import { call, save } from "../shared/api.js";
import { h } from "../shared/dom.js";
import { button, problem } from "../shared/parts.js";
import { changed } from "../shared/state.js";
import { fileName } from "../shared/words.js";

const NAMES = { model: "queuepretrain", onnx: "ONNX", sentence_transformers: "sentence-transformers" };
const downloads = new Map(); // by job and format: {isBusy}, {error} or {checksum}

async function download(job, format) {
  const note = (state) => (downloads.set(`${job.id} ${format}`, state), changed());
  note({ isBusy: true });
  try {
    const response = await call(`/jobs/${job.id}/model?to=${format}`);
    save(await response.blob(), fileName(job, `${format}.zip`));
    note({ checksum: response.headers.get("X-Checksum-SHA256") });
  } catch (error) {
    note({ error });
  }
}

export function downloadsView(job) {
  return h(
    "ul.card.formats",
    Object.entries(job.model.formats).map(([format, holds]) => {
      const { isBusy, error, checksum } = downloads.get(`${job.id} ${format}`) ?? {};
      return h(
        "li",
        { key: format, "aria-label": format },
        h(
          "div",
          h("b", `For ${NAMES[format] ?? format}`),
          h("small", { class: holds.startsWith("only") && "partial" }, `Holds ${holds}.`),
          checksum && h("small", `SHA-256 ${checksum}`),
        ),
        button(
          format === "model" ? ".primary" : "",
          isBusy ? "Preparing…" : "Download",
          () => download(job, format),
          Boolean(isBusy),
        ),
        error && problem(error.message),
      );
    }),
  );
}
