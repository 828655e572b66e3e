// Messages in a corner of the window, where they are seen on any page and at any width.

import { sentence } from "../api/errors.js";
import { apiKey } from "../api/session.js";
import { clock } from "../lib/format.js";
import { html } from "../lib/preact.js";
import { store } from "../lib/store.js";
import { Icon } from "./icons.js";

const SHOWN_MS = 4000;

const notices = store([]);
let lastId = 0;

// Nothing of a key's work may stay when it signs out.
apiKey.subscribe(() => {
  for (const each of notices.get()) each.cancel?.();
  notices.set([]);
});

// A notice has a `title`, and may have `text`, `tone`, `share` (its progress) and `cancel`.
// One of a failure stays until it is dismissed, and a busy one until it is closed.
export function notify(notice) {
  const id = ++lastId;
  const close = () => notices.set(notices.get().filter((each) => each.id !== id));
  const update = (news) =>
    notices.set(notices.get().map((each) => (each.id === id ? { ...each, ...news } : each)));
  notices.set([...notices.get(), { ...notice, id, close }]);
  if (!["bad", "busy"].includes(notice.tone)) setTimeout(close, SHOWN_MS);
  return { update, close };
}

export const Notices = ({ trouble }) => html`
  <section class="notices" aria-label="Notices" aria-live="polite">
    ${notices.use().map((each) => html`<${Notice} key=${each.id} ...${each} />`)}
    ${
      trouble &&
      html`
        <${Notice}
          key="trouble"
          tone="bad"
          title=${sentence(trouble.error)}
          text=${staleness(trouble)}
        />
      `
    }
  </section>
`;

const staleness = ({ readAt }) =>
  `${readAt ? `What you see is from ${clock(readAt)}. ` : ""}Trying again…`;

const Notice = ({ tone = "neutral", title, text, share, cancel, close }) => html`
  <div class="notice ${tone}" role=${tone === "bad" ? "alert" : null}>
    <${Icon} name=${tone === "bad" ? "warning" : tone} />
    <div>
      <strong>${title}</strong>
      ${text && html`<p aria-live=${cancel ? "off" : null}>${text}</p>`}
      ${share >= 0 && html`<progress value=${share} aria-label=${title} />`}
    </div>
    ${cancel && html`<button class="small" onClick=${cancel}>Cancel</button>`}
    ${close && tone === "bad" && html`<button class="small" onClick=${close}>Dismiss</button>`}
  </div>
`;
