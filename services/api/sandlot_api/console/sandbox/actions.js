// The operations that a user can start on a sandbox. Each goes to the id of the sandbox that was
// shown.

import { operate } from "../api/changes.js";
import { call } from "../api/client.js";
import { moment, nameAndId, nameOf } from "../lib/format.js";
import { html } from "../lib/preact.js";
import { Button } from "../ui/basics.js";
import { ask } from "../ui/dialog.js";
import { Field, NameField, numberIn } from "../ui/form.js";

const STORABLE = ["running", "paused", "suspended"];

const post = (box, route, verb, body) =>
  operate("POST", `sandboxes/${box.id}/${route}`, { body, what: `${verb} ${nameOf(box)}` });

export const wake = (box) => post(box, "wake", "Wake");

export function Actions({ box }) {
  const button = (label, states, act) =>
    html`<${Button} isEnabled=${states.includes(box.state)} act=${() => act(box)}>${label}<//>`;
  return html`
    ${button("Pause", ["running"], () => post(box, "pause", "Pause"))}
    ${button("Suspend", ["running", "paused"], () => post(box, "suspend", "Suspend"))}
    ${button("Wake", ["paused", "suspended"], wake)}
    ${button("Snapshot", STORABLE, takeSnapshot)}
    ${button("Fork", STORABLE, fork)}
    <${Button} class="wary" act=${() => remove(box)}>Delete<//>
  `;
}

// The ways back for a sandbox that has failed.
export function Rescue({ box }) {
  const toNewest = async () => rollBack(box, await call(`snapshots/${box.newest_snapshot_id}`));
  const hasNoDisk = [
    "no_capacity",
    "quota_exceeded",
    "start_failed",
    "build_failed",
    "worker_lost",
  ].includes(box.cause);
  return html`
    <div class="actions">
      ${
        !hasNoDisk &&
        html`
          <${Button} class="small" act=${() => post(box, "wake", "Boot", { memory: false })}>
            Boot from its disk
          <//>
        `
      }
      ${
        box.newest_snapshot_id &&
        html`
          <${Button} class="small" act=${toNewest}>Roll back to its newest snapshot<//>
        `
      }
    </div>
  `;
}

function takeSnapshot(box) {
  ask({
    title: `Take a snapshot of ${nameOf(box)}`,
    body: html`<${NameField} placeholder="Optional" />`,
    action: "Take snapshot",
    submit: ({ name }) => post(box, "snapshots", "Snapshot", { name }),
  });
}

function fork(box) {
  ask({
    title: `Fork ${nameOf(box)}`,
    body: html`
      <${Field}
        label="Number of forks"
        name="count"
        type="number"
        min="1"
        max="100"
        defaultValue="1"
        required
        hint="Each is a new sandbox with this one's files and running programs."
      />
    `,
    action: "Fork",
    submit: ({ count }) => post(box, "fork", "Fork", { count: numberIn(count) }),
  });
}

export function rollBack(box, snapshot) {
  ask({
    title: "Roll back?",
    body: html`
      <p><strong>${nameAndId(box)}</strong> goes back to <strong>${nameAndId(snapshot)}</strong>.</p>
      <p>All that it has done since ${moment(snapshot.created_at)} is discarded.</p>
    `,
    action: "Roll back",
    isDanger: true,
    submit: () => post(box, "rollback", "Roll back", { snapshot_id: snapshot.id }),
  });
}

function remove(box) {
  ask({
    title: "Delete this sandbox?",
    body: html`
      <p><strong>${nameAndId(box)}</strong> and all its files will be gone for good.</p>
      <p>Its timeline and the snapshots that you took stay.</p>
    `,
    action: "Delete",
    isDanger: true,
    submit: () => operate("DELETE", `sandboxes/${box.id}`, { what: `Delete ${nameOf(box)}` }),
  });
}
