import { shape } from "./dom.js";

const [LEFT, EDGE] = [58, 8];

// Each tick is [fraction of the height, label]. `draw` gets a function that maps two fractions to a point.
function frame(label, width, height, ticks, draw) {
  const at = (x, y) => [LEFT + x * (width - LEFT - EDGE), EDGE + (1 - y) * (height - 2 * EDGE)];
  const grid = ticks.flatMap(([share, text]) => {
    const [[x1, y], [x2]] = [at(0, share), at(1, share)];
    return [
      shape("line", { x1, x2, y1: y, y2: y }),
      shape("text", { x: x1 - 6, y: y + 4, "text-anchor": "end" }, text),
    ];
  });
  const attributes = { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": label };
  return shape("svg", attributes, ...grid, ...draw(at));
}

// The scale is logarithmic, because a boot takes a hundred times as long as a warm create.
export function latencyPlot(creates) {
  const powers = creates.map(({ ms }) => Math.log10(Math.max(ms, 1)));
  const low = Math.floor(Math.min(...powers));
  const span = Math.max(Math.ceil(Math.max(...powers)) - low, 1);
  const ticks = Array.from({ length: span + 1 }, (_, step) => [step / span, duration(10 ** (low + step))]);
  return frame("Create latency, oldest first", 620, 130, ticks, (at) =>
    creates.map(({ ms, source }, index) => {
      const [cx, cy] = at((index + 0.5) / creates.length, (powers[index] - low) / span);
      return shape("circle", { cx, cy, r: 3, class: source }, shape("title", {}, duration(ms)));
    }),
  );
}

export function linePlot(label, kind, values, most, unit) {
  const ticks = [0, 0.5, 1].map((share) => [share, `${Math.round(share * most)} ${unit}`]);
  return frame(label, 300, 84, ticks, (at) => {
    const points = values.map((value, index) => at(index / Math.max(values.length - 1, 1), value / most));
    return [shape("polyline", { class: kind, points: points.join(" ") })];
  });
}

export const duration = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${+(ms / 1000).toFixed(1)} s`);
