// One sandbox: its operations, its CPU and memory, and its history.

import { call, follow, list, operate, repeated } from "./api.js";
import { byId, complain, describe, element, row, tinted } from "./dom.js";
import { linePlot } from "./plots.js";

const MOST_EVENTS = 500;
const MOST_SAMPLES = 120;
const MIB = 2 ** 20;
const STORABLE = ["running", "paused", "suspended"];
// Each button's route, and the states in which it is enabled.
const BUTTONS = {
  Pause: ["pause", ["running"]],
  Suspend: ["suspend", ["running", "paused"]],
  Wake: ["wake", ["paused", "suspended"]],
  Snapshot: ["snapshots", STORABLE],
  Fork: ["fork", STORABLE],
};
// What the history shows of an event's data. Other types show all of it.
const SUMMARIES = {
  "sandbox.requested": ({ spec }) => [spec.template, spec.size],
  "sandbox.captured": ({ capture }) => ({ frozen_ms: capture.frozen_ms }),
  "sandbox.stored": ({ layer }) => ({ stored_bytes: layer.stored_bytes }),
  "snapshot.created": ({ snapshot }) => ({ id: snapshot.id, name: snapshot.name }),
  "operation.requested": ({ kind, options }) => [kind, ...(options.reason ? [options.reason] : [])],
  "operation.succeeded": ({ result }) => result,
  "command.started": ({ program }) => program,
  "command.exited": ({ outcome, exit_code }) => ({ outcome, exit_code }),
};

const named = ({ id, name }) => (name ? `${name} (${id})` : id);
const takenAt = (snapshot) => new Date(snapshot.created_at).toLocaleString([], { hour12: false });

export async function showDetail(id, signal) {
  const path = `sandboxes/${encodeURIComponent(id)}`;
  const [head, plots] = [element("div"), element("div", { class: "pair" })];
  const chooser = snapshotChooser(path);
  const timeline = element("table", { id: "timeline" });
  const history = element("div", { class: "scroll" }, timeline);
  byId("detail").replaceChildren(head, chooser.node, plots, element("h3", {}, "History, newest first"), history);

  let state, drawn;
  const load = async () => {
    const box = await call(path, { signal });
    if (box.id !== id) {
      // A name or a prefix may come to mean another sandbox, so the page starts again from the id.
      if (!signal.aborted) location.replace(`#${box.id}`);
      return;
    }
    const { items } = await list(`snapshots?sandbox_id=${id}`, Infinity, { signal });
    if (drawn !== (drawn = JSON.stringify(box))) head.replaceChildren(...summary(path, box));
    chooser.update(box, items);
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

function summary(path, box) {
  const buttons = Object.entries(BUTTONS).map(([label, [route, states]]) =>
    button(label, states.includes(box.state), () => operate("POST", `${path}/${route}`)),
  );
  const remove = async () => confirm(`Delete ${named(box)}, with all its files?`) && operate("DELETE", path);
  buttons.push(button("Delete", box.state !== "deleted", remove));
  return [
    element("div", { class: "bar" }, element("h2", {}, box.name ?? box.id), tinted(box.state)),
    element("p", { class: "faint" }, `${box.id} · ${box.region} · network: ${describe(box.network)}`),
    box.cause ? element("p", { id: "reason" }, [box.cause, box.message].filter(Boolean).join(": ")) : "",
    element("div", { class: "bar" }, ...buttons),
  ];
}

// The chooser is updated in place, because redrawing it would reset the choice and close its open list.
function snapshotChooser(path) {
  let box, drawn, chosenId;
  let snapshots = [];
  const choice = element("select", { "aria-label": "Snapshot to go back to", change: () => (chosenId = choice.value) });
  const rollBack = async () => {
    const chosen = snapshots.find((each) => each.id === choice.value);
    if (!chosen) throw new Error("The snapshot that you chose is gone. Choose another.");
    const question = `Roll ${named(box)} back to ${named(chosen)}, of ${takenAt(chosen)}, and discard all that it has done since?`;
    if (confirm(question)) await operate("POST", `${path}/rollback`, { snapshot_id: chosen.id });
  };
  const node = element("div", { class: "bar", hidden: "" }, choice, button("Roll back", true, rollBack));
  const update = (...news) => {
    [box, snapshots] = news;
    node.hidden = !snapshots.length || box.state === "deleted";
    if (drawn === (drawn = JSON.stringify(snapshots))) return;
    const label = (each) => `${each.name ?? (each.kind === "checkpoint" ? "Checkpoint" : each.id)} · ${takenAt(each)}`;
    choice.replaceChildren(...snapshots.map((each) => element("option", { value: each.id }, label(each))));
    if (!chosenId) return;
    // A chosen checkpoint may have been deleted. Say so, rather than silently select another snapshot.
    if (!snapshots.some((each) => each.id === chosenId)) {
      choice.prepend(element("option", { value: chosenId, disabled: "" }, "The chosen snapshot is gone"));
    }
    choice.value = chosenId;
  };
  return { node, update };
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
  return row([clock, tinted(kind, type), describe(SUMMARIES[type]?.(data) ?? data)]);
}
