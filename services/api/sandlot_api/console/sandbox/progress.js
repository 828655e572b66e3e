// What a sandbox is busy with, whoever has asked for it.

import { cancel } from "../api/changes.js";
import { call } from "../api/client.js";
import { useQuery } from "../api/queries.js";
import { may } from "../api/session.js";
import { bytes, capital, count, secondsBetween, words } from "../lib/format.js";
import { html, useRef } from "../lib/preact.js";
import { plainOutput } from "../lib/text.js";
import { Button, Callout, Elapsed } from "../ui/basics.js";

const DOING = {
  create: "Starting",
  pause: "Pausing",
  suspend: "Suspending",
  wake: "Waking",
  snapshot: "Taking a snapshot",
  fork: "Forking",
  rollback: "Rolling back",
  resize: "Resizing",
  network: "Changing the network policy",
  delete: "Deleting",
};

export function Progress({ targetId }) {
  const seenId = useRef();
  const load = async (signal) => {
    const { items } = await call("operations", {
      query: { target_id: targetId, state: ["queued", "running"] },
      signal,
    });
    const isSlow = items.length > 0 && items.at(-1).id === seenId.current;
    seenId.current = items.at(-1)?.id;
    // A quick operation would only make the page jump.
    if (!isSlow) return null;
    // Only a single operation tells how far its transfer has come.
    const first = await call(`operations/${seenId.current}`, { signal });
    if (first.finished_at) return null;
    const log = await call("events", {
      query: { sandbox_id: targetId, type: "build.output", order: "newest", limit: 1 },
      signal,
    });
    const news = log.items.find((each) => secondsBetween(first.created_at, each.time) >= 0);
    return {
      ...first,
      behind: items.length - 1,
      lastLine: news?.data.text.trim().split("\n").at(-1),
    };
  };
  const { data: operation } = useQuery(load, [targetId], {
    everyMs: () => (seenId.current ? 750 : 5000),
  });
  if (!operation) return null;
  const { id, kind, state, progress, behind, lastLine, created_at } = operation;
  const transfer =
    progress &&
    `${progress.direction === "store" ? "Stored" : "Fetched"} ${bytes(progress.done_bytes)}`;
  return html`
    <${Callout} tone="busy" title=${DOING[kind] ?? capital(words(kind))}>
      <p>
        ${state === "queued" ? "It has waited for room on a worker for " : "Under way for "}
        <${Elapsed} since=${created_at} />.
        ${progress && ` ${transfer} of ${bytes(progress.total_bytes)}.`}
        ${behind > 0 && ` Behind it: ${count(behind, "operation")}.`}
      </p>
      ${lastLine && may("use") && html`<p class="mono">${plainOutput(lastLine).slice(0, 200)}</p>`}
      ${
        progress?.total_bytes > 0 &&
        html`
          <progress value=${progress.done_bytes / progress.total_bytes} aria-label="Transfer" />
        `
      }
      ${
        state === "queued" &&
        may("use") &&
        html`
          <${Button} class="small" act=${() => cancel(id)}>Cancel<//>
        `
      }
    <//>
  `;
}
