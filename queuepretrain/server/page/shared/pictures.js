// A picture with boxes or masks on it: a model's answer, or a set's own targets.

import { h } from "./dom.js";

const masks = new WeakMap();

// COCO's compressed run lengths: five bits a character, and each run relative to the one two before.
function runLengths(text) {
  const runs = [];
  for (let at = 0; at < text.length;) {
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

function painted(segments, colourOf) {
  const [height, width] = segments[0].rle.size;
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  const pen = canvas.getContext("2d");
  for (const { rle, label } of segments.filter(({ label }) => colourOf(label) !== "transparent")) {
    pen.fillStyle = colourOf(label);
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
  return canvas.toDataURL();
}

// The likeliest is drawn last, on top.
function boxes(objects, [width, height], shape, colourOf) {
  const share = (part, whole) => `${(100 * part) / whole}%`;
  const [wide, tall] = [Math.min(1, width / height / shape), Math.min(1, (shape * height) / width)];
  return h(
    "div.boxes",
    { style: `width: ${share(wide, 1)}; height: ${share(tall, 1)}` },
    objects.toReversed().map(({ label, score, box }) => {
      const [left, top, right, bottom] = box;
      const place = `left: ${share(left, width)}; top: ${share(top, height)}; width: ${share(right - left, width)}; height: ${share(bottom - top, height)}`;
      const words = score == null ? label : `${label} ${score.toFixed(2)}`;
      const tag = h(
        "span",
        { class: [left > width * 0.7 && "right", top > height * 0.1 && "above"].filter(Boolean).join(" ") },
        words,
      );
      return h("div.box", { style: `${place}; --tint: ${colourOf(label)}`, title: words }, tag);
    }),
  );
}

// `shape` is the frame's width over its height. The picture is fitted inside it.
export function picture({ picture: src, image, size, objects, segments }, shape, colourOf) {
  if (segments?.length && !masks.has(segments)) masks.set(segments, painted(segments, colourOf));
  return h(
    "div.picture",
    { style: `aspect-ratio: ${shape}` },
    h("img", { src, alt: image }),
    segments?.length > 0 && h("img.mask", { src: masks.get(segments), alt: "" }),
    objects && size && boxes(objects, size, shape, colourOf),
  );
}
