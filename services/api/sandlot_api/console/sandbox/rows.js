// Folds a sandbox's events into the rows of its timeline: one for each command, operation or
// incident.
//
// A row has a `kind`, a `title`, an `outcome` and a `tone`: good, bad, busy, warning or neutral.
// `start` and `end` are its first and last event, and `steps` those between.

import { causeOf } from "../api/errors.js";
import { bytes, capital, count, duration, words } from "../lib/format.js";

const OPERATION_ENDS = ["operation.succeeded", "operation.failed", "operation.canceled"];
const TITLES = { rollback: "Roll back", network: "Change the network policy" };
const REASONS = {
  build: "for a build",
  call_inside: "for a call",
  ceiling: "by the operator's ceiling",
  checkpoint: "as a checkpoint",
  drain: "to leave its worker",
  duplicate: "as a duplicate",
  idle: "when idle",
  move: "for a move",
  pressure: "for its host's sake",
  timeout: "at its time limit",
  worker_lost: "after its worker's loss",
};
const SOURCES = {
  warm_pool: "from the warm pool",
  base_snapshot: "from a base snapshot",
  snapshot: "from a snapshot",
  boot: "booted",
};

const hostOf = ({ host, port }) => (port ? `${host}:${port}` : host);
// Events that are a row by themselves. Each gives a tone, a title and an outcome.
const INCIDENTS = {
  "sandbox.failed": ({ failure }) => ["bad", "The sandbox failed", causeOf(failure.cause)],
  "sandbox.held": ({ failure }) => ["warning", "Its host paused it", causeOf(failure.cause)],
  "sandbox.restored": ({ age_s }) => [
    "warning",
    "Restored from a snapshot",
    age_s ? `${duration(age_s)} of work is gone` : "",
  ],
  "sandbox.arrived": ({ region, from_region, loss }) => [
    loss ? "warning" : "good",
    `Arrived in ${region} from ${from_region}`,
    loss ? "in older state" : "",
  ],
  "sandbox.replication_failed": ({ region, failure }) => [
    "warning",
    `Not copied to ${region}`,
    causeOf(failure.cause),
  ],
  "sandbox.recovered": () => ["good", "Its worker is back"],
  "sandbox.updated": () => ["neutral", "Settings changed"],
  "egress.allowed": (data) => ["neutral", `Connect to ${hostOf(data)}`, "allowed"],
  "egress.denied": (data) => ["warning", `Connect to ${hostOf(data)}`, "denied"],
  "activity.dropped": (data) => ["warning", `${count(data.count, "event")} came too fast to keep`],
  "file.transferred": ({ direction, kind, size_bytes, outcome, code }) => [
    { succeeded: "good", failed: "bad" }[outcome] ?? "neutral",
    `${capital(direction)} ${kind === "file" ? "a file" : "a folder"}`,
    outcome === "succeeded" ? bytes(size_bytes) : words(code ?? outcome),
  ],
};

// Newest first. What began before the oldest of `events` is left out, since it belongs among older
// rows.
export function rowsOf(events) {
  const groups = new Map();
  const group = (id) => groups.get(id) ?? groups.set(id, { id, steps: [] }).get(id);
  let running;
  for (const event of events) {
    const { type, data } = event;
    if (type === "operation.started") running = event.operationid;
    if (type === "command.started") group(data.command_id).start = event;
    else if (type === "command.exited") group(data.command_id).end = event;
    else if (type === "operation.requested") group(event.operationid).start = event;
    else if (OPERATION_ENDS.includes(type)) group(event.operationid).end = event;
    else if (Object.hasOwn(INCIDENTS, type)) group(event.id).start = event;
    else if (type === "build.output") group(running).steps.push(event);
    else if (event.operationid) group(event.operationid).steps.push(event);
  }
  const rows = [...groups.values()]
    .filter((each) => each.start)
    .map((each) => ({ ...each, ...summary(each) }));
  return withoutRepeats(
    rows.sort((a, b) => new Date(a.start.time) - new Date(b.start.time)),
  ).reverse();
}

// The start and the end that an entry of the record stands for.
export function eventsOf({ id, argv, started_at, changed_at, outcome, exit_code }) {
  const data = { command_id: id, program: argv[0] ?? "", outcome, exit_code };
  const start = { type: "command.started", time: started_at, data };
  return outcome ? [start, { type: "command.exited", time: changed_at, data }] : [start];
}

// A program that keeps trying one host would otherwise fill the page.
function withoutRepeats(rows) {
  const kept = [];
  for (const row of rows) {
    const last = kept.at(-1);
    const isRepeat =
      row.start.type.startsWith("egress.") &&
      last?.title === row.title &&
      last.outcome === row.outcome;
    if (isRepeat) last.times += 1;
    else kept.push({ ...row, times: 1 });
  }
  return kept;
}

function summary({ start, end }) {
  if (start.type === "command.started")
    return { kind: "command", title: start.data.program, ...commandOutcome(end?.data) };
  if (start.type === "operation.requested") {
    const { kind, options } = start.data;
    const title = [TITLES[kind] ?? capital(words(kind)), options?.name, REASONS[options?.reason]]
      .filter(Boolean)
      .join(" ");
    return { kind: "operation", title, ...operationOutcome(end) };
  }
  const [tone, title, outcome] = INCIDENTS[start.type](start.data);
  return { kind: "incident", tone, title, outcome };
}

function commandOutcome(exit) {
  if (!exit) return { tone: "busy", outcome: "running" };
  const texts = {
    exited: `exit ${exit.exit_code}`,
    signaled: `killed by signal ${exit.exit_code - 128}`,
  };
  return {
    tone: exit.outcome === "exited" && exit.exit_code === 0 ? "good" : "bad",
    outcome: texts[exit.outcome] ?? words(exit.outcome),
  };
}

function operationOutcome(end) {
  if (!end) return { tone: "busy", outcome: "under way" };
  if (end.type === "operation.canceled") return { tone: "neutral", outcome: "canceled" };
  if (end.type === "operation.failed")
    return { tone: "bad", outcome: causeOf(end.data.failure.cause) };
  const { source, stored_bytes, sandbox_ids, errors } = end.data.result ?? {};
  if (errors?.length)
    return {
      tone: "bad",
      outcome: `${errors.length} of ${errors.length + sandbox_ids.length} did not start`,
    };
  if (sandbox_ids) return { tone: "good", outcome: count(sandbox_ids.length, "fork") };
  return {
    tone: "good",
    outcome: typeof stored_bytes === "number" ? `${bytes(stored_bytes)} stored` : SOURCES[source],
  };
}
