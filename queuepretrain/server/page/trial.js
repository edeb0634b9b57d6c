// Downloading a model, and trying it on a picture.

import { action, api, byId, colour, element, json, say } from "./common.js";

const SHOWN_SIZE = 420;

// COCO's compressed run lengths: five bits a character, and each run relative to the one two before.
function runLengths(text) {
  const runs = [];
  for (let at = 0; at < text.length; ) {
    let [value, shift, code] = [0, 0, 32];
    while (code & 32) {
      code = text.charCodeAt(at++) - 48;
      value |= (code & 31) << shift;
      shift += 5;
    }
    if (code & 16) value |= -1 << shift;
    runs.push(runs.length > 2 ? value + runs.at(-2) : value);
  }
  return runs;
}

function maskOf(segments) {
  const [height, width] = segments[0].rle.size;
  const canvas = new OffscreenCanvas(width, height);
  const pen = canvas.getContext("2d");
  for (const { rle, value } of segments) {
    pen.fillStyle = colour(value);
    let place = 0; // down each column in turn
    runLengths(rle.counts).forEach((run, index) => {
      const end = place + run;
      while (index % 2 && place < end) {
        const length = Math.min(end - place, height - (place % height));
        pen.fillRect(Math.floor(place / height), place % height, 1, length);
        place += length;
      }
      place = end;
    });
  }
  return canvas;
}

// Returns [text, colour] for each thing found.
async function draw(file, result) {
  const picture = await createImageBitmap(file);
  const scale = SHOWN_SIZE / Math.max(picture.width, picture.height);
  const canvas = Object.assign(byId("drawing"), { width: picture.width * scale, height: picture.height * scale });
  const pen = canvas.getContext("2d");
  pen.drawImage(picture, 0, 0, canvas.width, canvas.height);
  if (result.segments) {
    pen.globalAlpha = 0.55;
    pen.drawImage(maskOf(result.segments), 0, 0, canvas.width, canvas.height);
    return result.segments.map(({ label, pixels, value }) => [`${label}: ${pixels} pixels`, colour(value)]);
  }
  if (result.objects) {
    const labels = [...new Set(result.objects.map(({ label }) => label))];
    Object.assign(pen, { lineWidth: 2, font: "bold 12px system-ui", textBaseline: "top" });
    const found = result.objects.toReversed().map(({ label, score, box }) => {
      const [left, top, right, bottom] = box.map((edge) => edge * scale);
      pen.strokeStyle = pen.fillStyle = colour(labels.indexOf(label));
      pen.strokeRect(left, top, right - left, bottom - top);
      pen.fillRect(left, top, pen.measureText(label).width + 6, 17);
      pen.fillStyle = "white";
      pen.fillText(label, left + 3, top + 3);
      return [`${label} ${score.toFixed(2)}`, pen.strokeStyle];
    }).reverse(); // the likeliest is drawn last, on top
    return found.length ? found : [["nothing found"]];
  }
  if (result.caption !== undefined) return [[result.caption]];
  return Object.entries(result.scores).sort((a, b) => b[1] - a[1]).slice(0, 5).map(([name, p]) => [`${name} ${p.toFixed(2)}`]);
}

function show({ answers = [], matches = [] }) {
  byId("answers").replaceChildren(...answers.map(([text, tint]) => {
    const item = element("li", {}, text);
    item.style.color = tint ?? "";
    return item;
  }));
  byId("matches").replaceChildren(...matches);
  byId("drawing").hidden = !answers.length;
  byId("outcome").hidden = false;
  byId("outcome").scrollIntoView({ block: "nearest" });
}

function chosen() {
  if (!byId("model").value) throw new Error("No job has finished yet.");
  return { job: `/jobs/${byId("model").value}`, file: byId("picture").files[0], words: byId("words").value.trim() };
}

byId("trial").onsubmit = action(async () => {
  const [{ job, file, words }, form] = [chosen(), new FormData()];
  if (!file) throw new Error("Choose a picture first.");
  form.append("images", file);
  const { task } = (await json(job)).settings;
  if (task === "vqa") form.append("question", words);
  if (!task) for (const label of words.split(",")) if (label.trim()) form.append("labels", label.trim());
  const [result] = await json(`${job}/predict`, "POST", form);
  show({ answers: await draw(file, result) });
});

byId("search").onclick = action(async () => {
  const [{ job, file, words }, form] = [chosen(), new FormData()];
  if (!words && !file) throw new Error("Type some words or choose a picture first.");
  form.append(...(words ? ["text", words] : ["image", file]));
  const figures = (await json(`${job}/search`, "POST", form)).map(async ({ image, score, row }) => {
    const src = URL.createObjectURL(await (await api(`${job}/images/${row}`)).blob());
    return element("figure", {}, element("img", { src, alt: "" }), element("figcaption", {}, `${score.toFixed(2)} ${image}`));
  });
  show({ matches: await Promise.all(figures) });
});

byId("download").onclick = action(async () => {
  const format = byId("format").value;
  const response = await api(`${chosen().job}/model?to=${format}`);
  const href = URL.createObjectURL(await response.blob());
  element("a", { href, download: `${byId("model").value}-${format}.zip` }).click();
  say(`SHA-256 ${response.headers.get("X-Checksum-SHA256")}`);
});
