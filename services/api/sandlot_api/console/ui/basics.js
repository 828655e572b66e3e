// The small parts that every page uses.

import { sentence } from "../api/errors.js";
import { may } from "../api/session.js";
import { duration, moment, relative, secondsBetween } from "../lib/format.js";
import { html, useEffect, useLayoutEffect, useReducer, useRef, useState } from "../lib/preact.js";
import { link } from "../lib/route.js";
import { plainOutput } from "../lib/text.js";
import { Icon } from "./icons.js";
import { notify } from "./notices.js";

const TONES = {
  good: ["running", "succeeded", "active"],
  busy: ["creating", "queued", "building", "draining"],
  calm: ["paused", "suspended"],
  bad: ["failed"],
};

// `under` is the title and the address of the page above.
export function Page({ title, under, badge, about, actions, children }) {
  useEffect(() => void (document.title = `${title} · Sandlot`), [title]);
  return html`
    <header class="page-head">
      ${under && html`<a class="up" href=${link(under.slice(1))}>← ${under[0]}</a>`}
      <div class="title"><h1>${title}</h1>${badge}</div>
      ${actions && html`<div class="actions">${actions}</div>`}
      ${about && html`<p class="about">${about}</p>`}
    </header>
    ${children}
  `;
}

export function Badge({ state }) {
  return html`
    <span class="badge ${Object.keys(TONES).find((tone) => TONES[tone].includes(state))}">
      ${state}
    </span>
  `;
}

export const Empty = ({ children }) => html`<div class="empty">${children}</div>`;

export const Loading = ({ error }) => html`<${Empty}>${error ? sentence(error) : "Loading…"}<//>`;

export function Needs({ scope, what, children }) {
  return may(scope)
    ? children
    : html`<div class="card"><${Empty}>${what} needs a key with the scope ${scope}.<//></div>`;
}

export const Callout = ({ tone, title, children }) => html`
  <section class="callout ${tone}" aria-label=${title}>
    <${Icon} name=${tone === "busy" ? "busy" : "warning"} />
    <div><strong>${title}</strong>${children}</div>
  </section>
`;

// `items` are pairs of a label and a value. One without a value is left out.
export const Facts = ({ items }) => html`
  <dl class="facts">
    ${items.map(
      ([label, value]) =>
        value &&
        html`
          <div key=${label}>
            <dt>${label}</dt>
            <dd>${value}</dd>
          </div>
        `,
    )}
  </dl>
`;

export const Time = ({ at }) =>
  html`<time datetime=${at} title=${moment(at)}>${relative(at)}</time>`;

export function Elapsed({ since }) {
  const [, redraw] = useReducer((ticks) => ticks + 1, 0);
  useEffect(() => {
    const timer = setInterval(redraw, 1000);
    return () => clearInterval(timer);
  }, []);
  return duration(Math.max(Math.round(secondsBetween(since, Date.now())), 1));
}

export const SandboxLink = ({ id }) =>
  html`<a class="mono" href=${link(["sandboxes", id])}>${id}</a>`;

// It takes no click while `act` runs, and reports its error. It is never `disabled`, which would
// lose the focus.
export function Button({ act, isEnabled = true, children, ...attributes }) {
  const [isBusy, setBusy] = useState(false);
  const click = async ({ detail: clicks }) => {
    if (isBusy || !isEnabled || clicks > 1) return;
    setBusy(true);
    try {
      await act();
    } catch (error) {
      notify({ tone: "bad", title: sentence(error) });
    }
    setBusy(false);
  };
  return html`
    <button type="button" ...${attributes} aria-disabled=${isBusy || !isEnabled} onClick=${click}>
      ${children}
    </button>
  `;
}

// Browsers have a clipboard only on HTTPS and localhost.
export function CopyButton({ text }) {
  const copy = async () => {
    await navigator.clipboard.writeText(text);
    notify({ tone: "good", title: "Copied" });
  };
  return navigator.clipboard && html`<${Button} class="small" act=${copy}>Copy<//>`;
}

// A program's output. It keeps to its end, unless the reader has scrolled away from there.
export function Output({ label, text }) {
  const [node, isAtEnd] = [useRef(), useRef(true)];
  useLayoutEffect(() => {
    if (isAtEnd.current) node.current.scrollTop = node.current.scrollHeight;
  }, [text]);
  const scroll = ({ target }) =>
    (isAtEnd.current = target.scrollHeight - target.scrollTop - target.clientHeight < 24);
  return html`
    <pre
      class="output"
      ref=${node}
      onScroll=${scroll}
      tabindex="0"
      role="region"
      aria-label=${label}
    >
${plainOutput(text)}</pre>
  `;
}

// Links of which one is current. Each item is a label, an address and whether it is that one.
export const Choices = ({ label, items, look = "chips" }) => html`
  <nav class=${look} aria-label=${label}>
    ${items.map(
      ([text, href, isCurrent]) => html`
        <a href=${href} aria-current=${isCurrent ? "true" : null}>${text}</a>
      `,
    )}
  </nav>
`;
