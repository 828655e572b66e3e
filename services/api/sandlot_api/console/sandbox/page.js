// One sandbox's page.

import { call } from "../api/client.js";
import { causeOf, messageOf } from "../api/errors.js";
import { useQuery } from "../api/queries.js";
import { may } from "../api/session.js";
import { nameOf, size } from "../lib/format.js";
import { html, useEffect } from "../lib/preact.js";
import { link, replace } from "../lib/route.js";
import { SnapshotTable } from "../pages/snapshots.js";
import {
  Badge,
  Callout,
  Choices,
  Empty,
  Loading,
  Needs,
  Output,
  Page,
  Time,
} from "../ui/basics.js";
import { Actions, Rescue } from "./actions.js";
import { Details } from "./details.js";
import { Files } from "./files.js";
import { Metrics } from "./metrics.js";
import { Progress } from "./progress.js";
import { Terminal } from "./terminal.js";
import { Timeline } from "./timeline.js";

const UNDER = ["Sandboxes", "sandboxes"];
const TABS = {
  "": "Timeline",
  terminal: "Terminal",
  files: "Files",
  snapshots: "Snapshots",
  details: "Details",
};

export function SandboxPage({ id, tab = "", query }) {
  const { data: box, error } = useQuery((signal) => call(`sandboxes/${id}`, { signal }), [id]);
  // A name or a prefix may come to mean another sandbox, so the page starts again from the id.
  useEffect(() => {
    if (box && box.id !== id) replace(link(["sandboxes", box.id, tab], query));
  }, [box?.id]);
  if (box?.id === id)
    return html`
      <${Sandbox} box=${box} tab=${Object.hasOwn(TABS, tab) ? tab : ""} query=${query} />
    `;
  const deleted = html`
    <a href=${link(["sandboxes"], { q: `${id} deleted` })}>Look among the deleted ones</a>
  `;
  return html`
    <${Page} title=${id} under=${UNDER}>
      <div class="card">
        ${
          error?.status === 404
            ? html`<${Empty}><strong>There is no such sandbox.</strong>${deleted}<//>`
            : html`<${Loading} error=${error} />`
        }
      </div>
    <//>
  `;
}

function Sandbox({ box, tab, query }) {
  const tabs = Object.entries(TABS).map(([name, text]) => [
    text,
    link(["sandboxes", box.id, name]),
    name === tab,
  ]);
  const id = box.name && html`<span class="mono">${box.id}</span> · `;
  const about = html`${id}${box.template} · ${size(box)} · created <${Time} at=${box.created_at} />`;
  // The timeline and the terminal stay while another tab is open, so that their rows and their
  // shell are kept.
  return html`
    <${Page}
      title=${nameOf(box)}
      under=${UNDER}
      badge=${html`<${Badge} state=${box.state} />`}
      about=${about}
      actions=${may("use") && box.state !== "deleted" && html`<${Actions} box=${box} />`}
    >
      ${
        box.cause &&
        box.state !== "deleted" &&
        html`
          <${Callout}
            tone=${box.state === "failed" ? "bad" : "warning"}
            title=${causeOf(box.cause)}
          >
            ${
              box.message &&
              html`
                <${Output} label="Cause" text=${messageOf(box.cause, box.message)} />
              `
            }
            ${box.state === "failed" && may("use") && html`<${Rescue} box=${box} />`}
          <//>
        `
      }
      <${Progress} targetId=${box.id} />
      ${box.state === "running" && html`<${Metrics} id=${box.id} />`}
      <${Choices} look="tabs" label="Parts of the sandbox" items=${tabs} />
      <div class="panel" hidden=${tab !== ""}><${Timeline} box=${box} /></div>
      <div class="panel" hidden=${tab !== "terminal"}>
        <${Needs} scope="use" what="The terminal"><${Terminal} box=${box} /><//>
      </div>
      ${
        tab === "files" &&
        html`
          <${Needs} scope="use" what="Looking at files"><${Files} box=${box} query=${query} /><//>
        `
      }
      ${tab === "snapshots" && html`<${SnapshotTable} box=${box} />`}
      ${tab === "details" && html`<${Details} box=${box} />`}
    <//>
  `;
}
