// One sandbox: its operations, its CPU and memory, and its history.

import { call, follow, operate, repeated } from "./api.js";
import { byId, complain, describe, element, row, tinted } from "./dom.js";
import { linePlot } from "./plots.js";

const MOST_EVENTS = 500;
const MOST_SAMPLES = 120;
const MIB = 2 ** 20;
const STORABLE = ["running", "paused", "suspended"];
// Each with its route, and the states that allow it.
const BUTTONS = {
  Pause: ["pause", ["running"]],
  Suspend: ["suspend", ["running", "paused"]],
  Wake: ["wake", ["paused", "suspended"]],
  Snapshot: ["snapshots", STORABLE],
  Fork: ["fork", STORABLE],
};
const BRIEFLY = {
  "sandbox.requested": ({ spec }) => [spec.template, spec.size],
  "sandbox.captured": ({ capture }) => ({ frozen_ms: capture.frozen_ms }),
  "sandbox.stored": ({ layer }) => ({ stored_bytes: layer.stored_bytes }),
  "snapshot.created": ({ snapshot }) => ({ id: snapshot.id, name: snapshot.name }),
  "operation.requested": ({ kind, options }) => [kind, ...(options.reason ? [options.reason] : [])],
  "operation.succeeded": ({ result }) => result,
  "command.started": ({ program }) => program,
  "command.exited": ({ outcome, exit_code }) => ({ outcome, exit_code }),
};

export async function showDetail(id, signal) {
  const path = `sandboxes/${encodeURIComponent(id)}`;
  const [head, plots] = [element("div"), element("div", { class: "pair" })];
  const timeline = element("table", { id: "timeline" });
  const history = element("div", { class: "scroll" }, timeline);
  byId("detail").replaceChildren(head, plots, element("h3", {}, "History, newest first"), history);

  let state, drawn;
  const load = async () => {
    const box = await call(path, { signal });
    const { items } = await call(`snapshots?sandbox_id=${box.id}`, { signal });
    // Drawing the same again would reset the choice of a snapshot.
    if (drawn !== (drawn = JSON.stringify([box, items]))) head.replaceChildren(...summary(path, box, items));
    state = box.state;
  };
  const reload = repeated(load, 30_000, signal, complain);
  const samples = [];
  const measure = async () => {
    if (state !== "running") return;
    samples.push(await call(`${path}/metrics`, { signal }));
    samples.splice(0, samples.length - MOST_SAMPLES);
    plots.replaceChildren(...usage(samples));
  };
  repeated(measure, 1000, signal, () => {});
  const onEvents = (events) => {
    timeline.prepend(...events.slice(-MOST_EVENTS).reverse().map(entry));
    while (timeline.children.length > MOST_EVENTS) timeline.lastChild.remove();
    if (events.some((each) => /^(sandbox|snapshot)\./.test(each.type))) reload();
  };
  await follow({ sandbox_id: id }, { signal, onEvents });
}

export function button(label, isEnabled, act) {
  const click = async ({ target }) => {
    target.disabled = true;
    complain(null);
    await act().catch(complain);
    target.disabled = false;
  };
  return element("button", { click, disabled: !isEnabled && "" }, label);
}

function summary(path, box, snapshots) {
  const name = box.name ?? box.id;
  const buttons = Object.entries(BUTTONS).map(([label, [route, states]]) =>
    button(label, states.includes(box.state), () => operate("POST", `${path}/${route}`)),
  );
  const remove = async () => confirm(`Delete ${name}, with all its files?`) && operate("DELETE", path);
  buttons.push(button("Delete", box.state !== "deleted", remove));
  if (snapshots.length && box.state !== "deleted") {
    const options = snapshots.map((each) => element("option", { value: each.id }, each.name ?? each.id));
    const choice = element("select", { "aria-label": "Snapshot to go back to" }, ...options);
    const rollBack = async () =>
      confirm(`Discard all that ${name} has done since that snapshot?`) &&
      operate("POST", `${path}/rollback`, { snapshot_id: choice.value });
    buttons.push(element("span", {}, choice, " ", button("Roll back", true, rollBack)));
  }
  return [
    element("div", { class: "bar" }, element("h2", {}, name), tinted(box.state)),
    element("p", { class: "faint" }, `${box.id} · ${box.region} · network: ${describe(box.network)}`),
    box.message ? element("p", { class: "failed" }, `${box.cause}: ${box.message}`) : "",
    element("div", { class: "bar" }, ...buttons),
  ];
}

function usage(samples) {
  const cpu = samples.map((each) => each.cpu_percent);
  const memory = samples.map((each) => each.memory_used_bytes / MIB);
  const plot = (title, kind, values, most, unit) => {
    const heading = element("h3", {}, `${title}: ${Math.round(values.at(-1))} ${unit}`);
    return element("div", {}, heading, linePlot(title, kind, values, most, unit));
  };
  const total = samples.at(-1).memory_total_bytes / MIB;
  return [plot("CPU", "running", cpu, 100, "%"), plot("Memory", "paused", memory, total, "MiB")];
}

function entry({ time, type, data }) {
  const [family, what] = type.split(".");
  const kind = ["failed", "denied"].includes(what) ? what : family;
  const at = new Date(time);
  const clock = element("time", { class: "faint", title: at.toString() }, at.toLocaleTimeString([], { hour12: false }));
  return row([clock, tinted(kind, type), describe(BRIEFLY[type]?.(data) ?? data)]);
}
