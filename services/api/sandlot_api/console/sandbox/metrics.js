// A running sandbox's CPU, memory and disk. Reading them neither wakes it nor keeps it awake.

import { call } from "../api/client.js";
import { useQuery } from "../api/queries.js";
import { bytes } from "../lib/format.js";
import { html, useRef } from "../lib/preact.js";
import { Sparkline } from "../ui/plots.js";

const MAX_SAMPLES = 40;

const part = (used, total) => [used / (total || 1), bytes(used), `of ${bytes(total)}`];
// Each gives a sample's share of the whole, and that in words.
const GAUGES = {
  CPU: (sample) => [sample.cpu_percent / 100, `${Math.round(sample.cpu_percent)} %`],
  Memory: (sample) => part(sample.memory_used_bytes, sample.memory_total_bytes),
  Disk: (sample) => part(sample.disk_used_bytes, sample.disk_total_bytes),
};

export function Metrics({ id }) {
  const samples = useRef([]);
  const load = async (signal) => {
    const sample = await call(`sandboxes/${id}/metrics`, { signal });
    return (samples.current = [...samples.current, sample].slice(-MAX_SAMPLES));
  };
  // A guest that is slow or frozen says nothing about the API.
  const { data, error } = useQuery(load, [id], { everyMs: 1500, isLocal: true });
  const gauge = ([label, read]) => {
    const [, amount, whole] = data && !error ? read(data.at(-1)) : [0, error ? "No reading" : "…"];
    const shares = samples.current.map((each) => read(each)[0]);
    return html`
      <div class="gauge">
        <span class="faint">${label}</span>
        <span><b>${amount}</b> <small class="faint">${whole}</small></span>
        <${Sparkline} label="${label} over time" shares=${shares} />
      </div>
    `;
  };
  return html`
    <section class="card gauges" aria-label="Metrics">${Object.entries(GAUGES).map(gauge)}</section>
  `;
}
