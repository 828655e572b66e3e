// The workers with their load, and how long creates have taken.

import { call } from "../api/client.js";
import { useQuery } from "../api/queries.js";
import { capital, count, duration, mebibytes, secondsBetween, words } from "../lib/format.js";
import { html } from "../lib/preact.js";
import { Badge, Callout, Empty, Loading, Page } from "../ui/basics.js";
import { DurationPlot, Meter } from "../ui/plots.js";

const SOURCE_TONES = {
  warm_pool: "good",
  base_snapshot: "calm",
  snapshot: "neutral",
  boot: "busy",
};

export const isEmulated = (worker) => worker.accelerator === "tcg";

export function WorkersPage() {
  const { data, error } = useQuery((signal) => call("workers", { signal }), []);
  const emulated = data?.items.filter(isEmulated).length;
  const where = data?.items.length > 1 ? ` on ${emulated} of ${data.items.length} workers` : "";
  return html`
    <${Page}
      title="Workers"
      about="The hosts that run sandboxes. Their load is what all tenants together have reserved."
    >
      ${!data && html`<${Loading} error=${error} />`}
      ${
        data?.items.length === 0 &&
        html`
          <${Callout} tone="bad" title="No worker answers">
            <p>No sandbox can start until one does.</p>
          <//>
        `
      }
      ${
        emulated > 0 &&
        html`
          <${Callout}
            tone="warning"
            title="The CPU is emulated${where}"
          >
            <p>
              Without KVM, programs in a sandbox run many times slower, and emulation is no security
              boundary.
            </p>
          <//>
        `
      }
      <div class="workers">
        ${data?.items.map((each) => html`<${Worker} key=${each.id} worker=${each} />`)}
      </div>
      <h2>Your last creates</h2>
      <div class="card padded"><${Creates} /></div>
    <//>
  `;
}

function Worker({ worker }) {
  const meter = (label, used, total, shown) => html`
    <${Meter} label=${label} used=${used} total=${total} text="${shown(used)} of ${shown(total)}" />
  `;
  return html`
    <section class="card padded worker" aria-label=${worker.id}>
      <div class="title">
        <h3 class="clip">${worker.id}</h3>
        ${worker.draining && html`<${Badge} state="draining" />`}
        <span class="badge ${isEmulated(worker) ? "busy" : "good"}">
          ${isEmulated(worker) ? "Emulated CPU" : "KVM"}
        </span>
      </div>
      <p class="faint">
        ${worker.vmm} ${worker.vmm_version} on ${worker.architecture}. Its warm
        pool has ${worker.pool_ready} of ${worker.pool_target} ready.
      </p>
      ${worker.problems.map((each) => html`<p class="form-error">${capital(each)}</p>`)}
      <div class="columns">
        ${meter("Slots", worker.slots_used, worker.slots, String)}
        ${meter("Memory", worker.memory_reserved_mib, worker.memory_mib, mebibytes)}
        ${worker.disk_mib > 0 && meter("Disk", worker.disk_reserved_mib, worker.disk_mib, mebibytes)}
      </div>
      ${
        isEmulated(worker) &&
        worker.choice_reason &&
        html`
          <small class="faint">Why: ${worker.choice_reason}</small>
        `
      }
    </section>
  `;
}

function Creates() {
  const query = { kind: "create", limit: 200 };
  const { data, error } = useQuery((signal) => call("operations", { query, signal }), [], {
    everyMs: 10_000,
  });
  if (!data) return html`<${Loading} error=${error} />`;
  const points = data.items
    .filter((each) => each.result?.source)
    .reverse()
    .map(({ created_at, finished_at, result }) => ({
      seconds: secondsBetween(created_at, finished_at),
      source: result.source,
      tone: SOURCE_TONES[result.source],
    }));
  if (!points.length) return html`<${Empty}>Nothing was created yet.<//>`;
  const legend = [...new Set(points.map((each) => each.source))].map((source) => {
    const times = points
      .filter((each) => each.source === source)
      .map((each) => each.seconds)
      .sort((a, b) => a - b);
    const median = duration(times[Math.ceil(times.length / 2) - 1]);
    return html`
      <span class="status ${SOURCE_TONES[source]}">
        ${capital(words(source))}: ${count(times.length, "create")}, median ${median}
      </span>
    `;
  });
  return html`
    <${DurationPlot} label="The time of each create, oldest first" points=${points} />
    <div class="legend">${legend}</div>
  `;
}
