// The tenant's API keys.

import { change } from "../api/changes.js";
import { identity, may } from "../api/session.js";
import { html } from "../lib/preact.js";
import { link } from "../lib/route.js";
import { printable } from "../lib/text.js";
import { Badge, Button, Choices, CopyButton, Needs, Page, Time } from "../ui/basics.js";
import { ask, openDialog } from "../ui/dialog.js";
import { Check, Field, numberIn, Select } from "../ui/form.js";
import { LiveTable } from "../ui/table.js";

const SCOPES = {
  use: "use · sandboxes, snapshots, templates and volumes",
  read: "read · lists and events, but nothing inside a sandbox",
  manage: "manage · all that, and keys, secrets and webhooks",
};

const isOwn = (key) => key.id === identity.get()?.key_id;
const labelOf = (key) => printable(key.label) || key.id;
const timeOrNever = (at) => (at ? html`<${Time} at=${at} />` : "Never");

const COLUMNS = [
  {
    title: "Key",
    width: "32%",
    cell: (key) => html`
      <span class="clip name" title=${key.label}>${printable(key.label) || "No label"}</span>
      <small class="faint">
        <span class="mono">${key.id}</span>
        ${isOwn(key) && " · signed in"}
      </small>
    `,
  },
  { title: "State", look: "bare", cell: ({ state }) => html`<${Badge} state=${state} />` },
  { title: "Scope", cell: ({ scopes }) => scopes.at(-1) },
  { title: "Last used", cell: ({ last_used_at }) => timeOrNever(last_used_at) },
  { title: "Expires", cell: ({ expires_at }) => timeOrNever(expires_at) },
  {
    title: "Actions",
    width: "7rem",
    look: "buttons",
    cell: (key) =>
      key.state === "active" &&
      html`
        <${Button} class="small" aria-label="Revoke ${labelOf(key)}" act=${() => revoke(key)}>
          Revoke
        <//>
      `,
  },
];

export function KeysPage({ query: { all } }) {
  const views = [
    ["Active", link(["keys"]), !all],
    ["All", link(["keys"], { all: true }), all],
  ];
  return html`
    <${Page}
      title="Keys"
      about="Give each person and each program a key of its own, with no more scope than it needs."
      actions=${may("manage") && html`<${Button} class="primary" act=${createKey}>New key<//>`}
    >
      <${Needs} scope="manage" what="Managing keys">
        <div class="toolbar"><${Choices} label="States" items=${views} /></div>
        <${LiveTable}
          label="Keys"
          path="keys"
          filter=${{ include_inactive: Boolean(all) }}
          columns=${COLUMNS}
          empty="No keys."
        />
      <//>
    <//>
  `;
}

function createKey() {
  ask({
    title: "New key",
    body: html`
      <${Field} label="Label" name="label" maxlength="128" placeholder="Who or what it is for" />
      <${Select} label="Scope" name="scope" options=${SCOPES} />
      <${Field} label="Expires after, days" name="expires_in_s" type="number" min="1" max="3650"
        hint="If empty, it expires when your own key does, if ever." />
    `,
    action: "Create",
    submit: async ({ label, scope, expires_in_s }) => {
      const body = { label, scopes: [scope], expires_in_s: numberIn(expires_in_s, 86_400) };
      showOnce(await change("POST", "keys", { body }));
    },
  });
}

function showOnce({ key }) {
  openDialog(
    "Copy the key now",
    (close) => html`
      <div class="form">
        <${Field}
          label="New key"
          class="mono"
          readonly
          value=${key}
          onFocus=${({ target }) => target.select()}
          hint="It cannot be shown again."
        />
        <div class="actions">
          <${CopyButton} text=${key} />
          <button class="primary" onClick=${close}>Done</button>
        </div>
      </div>
    `,
  );
}

function revoke(key) {
  ask({
    title: "Revoke this key?",
    body: html`
      <p>
        <strong>${labelOf(key)}</strong> stops working at once, with its streams, links and
        webhooks.
      </p>
      ${
        isOwn(key) &&
        html`
          <p class="form-error">You are signed in with it, and will be signed out.</p>
        `
      }
      <${Check} name="cascade" label="Also revoke the keys that it made" />
    `,
    action: "Revoke",
    isDanger: true,
    submit: ({ cascade }) =>
      change("DELETE", `keys/${key.id}`, { query: { cascade: Boolean(cascade) } }),
  });
}
