// The list of sandboxes, the latency of creates, and the workers.

import { call, follow, list, repeated } from "./api.js";
import { byId, complain, describe, element, table, tinted } from "./dom.js";
import { duration, latencyPlot } from "./plots.js";

const MOST_LISTED = 1000;

export async function showOverview(signal) {
  let page = { items: [] };
  const draw = () => drawSandboxes(page);
  // The cursor comes first, so that no change falls between the list and the stream.
  const { cursor } = await call("events/cursor", { signal });
  const load = async () => {
    page = await list(`sandboxes?include_deleted=${byId("deleted").checked}`, MOST_LISTED, { signal });
    draw();
    drawLatency((await list("operations?kind=create", 200, { signal })).items);
  };
  const reload = repeated(load, 30_000, signal, complain);
  repeated(() => drawWorkers(signal), 3000, signal, () => {});
  byId("deleted").addEventListener("change", reload, { signal });
  byId("filter").addEventListener("input", draw, { signal });
  addEventListener("hashchange", draw, { signal });
  const onLink = (isLive) => (byId("link").textContent = isLive ? "Live" : "Reconnecting…");
  await follow({ cursor, type: "sandbox.*" }, { signal, onEvents: reload, onLink });
}

function drawSandboxes({ items, next_cursor }) {
  const wanted = byId("filter").value.toLowerCase();
  const matches = (box) =>
    describe([box.id, box.name, box.state, box.cause, box.template, box.metadata]).toLowerCase().includes(wanted);
  const rows = items.filter(matches).map((box) => [
    element("a", { href: `#${box.id}`, "aria-current": location.hash === `#${box.id}` }, box.name ?? box.id),
    element("span", { title: box.message ?? false }, tinted(box.state), box.cause ? ` (${box.cause})` : ""),
    box.template,
    `${box.cpus} CPU, ${box.memory_mib} MiB`,
    describe(box.metadata),
  ]);
  byId("sandboxes").replaceChildren(
    table(["Sandbox", "State", "Template", "Size", "Metadata"], rows, "No sandboxes."),
    next_cursor ? tinted("faint", `Only the newest ${MOST_LISTED} are shown.`) : "",
  );
}

function drawLatency(operations) {
  const creates = operations
    .filter((each) => each.result?.source)
    .map((each) => ({ ms: new Date(each.finished_at) - new Date(each.created_at), source: each.result.source }))
    .reverse();
  if (!creates.length) return byId("latency").replaceChildren(tinted("faint", "Nothing was created yet."));
  const legend = [...new Set(creates.map((each) => each.source))].map((source) => {
    const times = creates.filter((each) => each.source === source).map((each) => each.ms);
    const median = times.sort((a, b) => a - b)[Math.ceil(times.length / 2) - 1];
    return tinted(source, `● ${source}: median ${duration(median)} of ${times.length}`);
  });
  byId("latency").replaceChildren(latencyPlot(creates), element("div", { class: "bar" }, ...legend));
}

async function drawWorkers(signal) {
  const rows = (await call("workers", { signal })).items.map((worker) => [
    worker.id,
    `${worker.vmm} ${worker.vmm_version} (${worker.accelerator})`,
    worker.architecture,
    `${worker.pool_ready} of ${worker.pool_target} ready`,
  ]);
  byId("workers").replaceChildren(table(["Worker", "VMM", "CPU", "Pool"], rows, "No worker answers."));
}
