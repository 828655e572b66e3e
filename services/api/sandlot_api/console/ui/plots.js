import { duration } from "../lib/format.js";
import { html } from "../lib/preact.js";

// `shares` run from 0 to 1, oldest first.
export function Sparkline({ label, shares }) {
  const width = Math.max(shares.length - 1, 1);
  const points = shares.map((share, index) => `${index},${21 - 20 * Math.min(share, 1)}`).join(" ");
  return html`
    <svg
      class="sparkline"
      viewBox="0 0 ${width} 22"
      preserveAspectRatio="none"
      role="img"
      aria-label=${label}
    >
      <polygon points="0,22 ${points} ${shares.length - 1},22" />
      <polyline points=${points} />
    </svg>
  `;
}

export const Meter = ({ label, used, total, text }) => html`
  <div class="meter">
    <span>${label}</span>
    <span class="faint">${text}</span>
    <progress
      class=${used >= 0.9 * total ? "bad" : ""}
      value=${total ? used / total : 0}
      aria-label=${label}
    />
  </div>
`;

// A dot for each of `points`, which have `seconds` and a `tone`. The scale is logarithmic, because
// a boot takes a hundred times as long as a warm create.
export function DurationPlot({ label, points }) {
  const powers = points.map(({ seconds }) => Math.log10(Math.max(seconds, 0.001)));
  const low = Math.floor(Math.min(...powers));
  const span = Math.max(Math.ceil(Math.max(...powers)) - low, 1);
  const y = (power) => `${100 * (1 - (power - low) / span)}%`;
  const tick = (power) => html`
    <line x1="0" x2="100%" y1=${y(power)} y2=${y(power)} />
    <text x="-8" y=${y(power)} dy="4">${duration(10 ** power)}</text>
  `;
  const dot = ({ seconds, tone }, index) => html`
    <circle
      class=${tone}
      cx="${(100 * (index + 0.5)) / points.length}%"
      cy=${y(powers[index])}
      r="3.5"
    >
      <title>${duration(seconds)}</title>
    </circle>
  `;
  return html`
    <svg class="plot" role="img" aria-label=${label}>
      ${Array.from({ length: span + 1 }, (_, step) => tick(low + step))}${points.map(dot)}
    </svg>
  `;
}
