// Line charts of several jobs' metrics.

const [WIDTH, HEIGHT, LEFT, TOP, BOTTOM, RIGHT] = [400, 250, 44, 24, 24, 16];

function shape(tag, attributes, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

// Each series is {colour, lines}, where lines are those of metrics.jsonl. Null if none has the key.
export function chart(key, series) {
  const curves = series.map(({ lines }) => lines.filter((line) => key in line).map((line) => [line.step, line[key]]));
  const points = curves.flat();
  if (!points.length) return null;
  const extreme = (axis, pick) => points.reduce((best, point) => pick(best, point[axis]), points[0][axis]);
  const [lastStep, low] = [extreme(0, Math.max), Math.min(0, extreme(1, Math.min))];
  const high = extreme(1, Math.max) * 1.05 || 1;
  const x = (step) => LEFT + (step / lastStep) * (WIDTH - LEFT - RIGHT);
  const y = (value) => HEIGHT - BOTTOM - ((value - low) / (high - low)) * (HEIGHT - TOP - BOTTOM);

  const svg = shape("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": key });
  svg.append(shape("text", { x: LEFT, y: 13, "font-weight": "bold" }, `${key} by step`));
  for (const share of [0, 0.25, 0.5, 0.75, 1]) {
    const [value, step] = [low + share * (high - low), Math.round(share * lastStep)];
    svg.append(
      shape("line", { x1: LEFT, x2: WIDTH - RIGHT, y1: y(value), y2: y(value), stroke: "#8884" }),
      shape("text", { x: LEFT - 6, y: y(value) + 4, "text-anchor": "end" }, Number(value.toPrecision(2))),
      shape("text", { x: x(step), y: HEIGHT - 8, "text-anchor": "middle" }, step),
    );
  }
  curves.forEach((curve, index) => {
    const [places, stroke] = [curve.map(([step, value]) => [x(step), y(value)]), series[index].colour];
    svg.append(shape("polyline", { points: places.join(" "), fill: "none", stroke, "stroke-width": 2 }));
    if (places.length < 20) svg.append(...places.map(([cx, cy]) => shape("circle", { cx, cy, r: 3, fill: stroke })));
  });
  return svg;
}
