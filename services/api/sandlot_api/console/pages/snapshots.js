// The tenant's snapshots, or one sandbox's.

import { operate } from "../api/changes.js";
import { may } from "../api/session.js";
import { bytes, moment, nameAndId, nameOf } from "../lib/format.js";
import { html } from "../lib/preact.js";
import { link } from "../lib/route.js";
import { rollBack } from "../sandbox/actions.js";
import { Button, Page, SandboxLink, Time } from "../ui/basics.js";
import { ask } from "../ui/dialog.js";
import { LiveTable } from "../ui/table.js";

export const SnapshotsPage = () => html`
  <${Page}
    title="Snapshots"
    about="A sandbox's memory and disk at one moment. New sandboxes can start from one."
  >
    <${SnapshotTable} />
  <//>
`;

// With `box`, only that sandbox's, to which it can roll back.
export function SnapshotTable({ box }) {
  const title = (each) => html`
    <span class="clip name" title=${nameAndId(each)}>${nameOf(each)}</span>
    <small class="faint">
      ${each.kind}${each.expires_at && html`, expires <${Time} at=${each.expires_at} />`}
    </small>
  `;
  const origin = (each) => html`
    <span class="clip">
      ${each.sandbox_id ? html`<${SandboxLink} id=${each.sandbox_id} />` : each.template}
    </span>
  `;
  const buttons = (each) => html`
    ${
      box &&
      box.state !== "deleted" &&
      html`
        <${Button}
          class="small"
          aria-label="Roll back to ${nameOf(each)}"
          act=${() => rollBack(box, each)}
        >
          Roll back
        <//>
      `
    }
    <a
      class="button small"
      href=${link(["new"], { snapshot: each.id })}
      aria-label="New sandbox from ${nameOf(each)}"
    >
      New sandbox
    </a>
    <${Button} class="small" aria-label="Delete ${nameOf(each)}" act=${() => deleteSnapshot(each)}>
      Delete
    <//>
  `;
  const columns = [
    { title: "Snapshot", cell: title },
    !box && { title: "Of", width: "20%", cell: origin },
    { title: "Stored", width: "10%", cell: ({ stored_bytes }) => bytes(stored_bytes) },
    { title: "Taken", width: "20%", cell: ({ created_at }) => moment(created_at) },
    may("use") && {
      title: "Actions",
      width: box ? "20rem" : "14rem",
      look: "buttons",
      cell: buttons,
    },
  ];
  return html`
    <${LiveTable}
      label="Snapshots"
      path="snapshots"
      filter=${{ sandbox_id: box?.id }}
      columns=${columns}
      empty="No snapshots."
    />
  `;
}

function deleteSnapshot(snapshot) {
  ask({
    title: "Delete this snapshot?",
    body: html`
      <p><strong>${nameAndId(snapshot)}</strong> will be gone for good.</p>
      <p>Sandboxes that were made from it stay whole.</p>
    `,
    action: "Delete",
    isDanger: true,
    submit: () =>
      operate("DELETE", `snapshots/${snapshot.id}`, { what: `Delete ${nameOf(snapshot)}` }),
  });
}
