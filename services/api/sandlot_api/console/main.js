// The frame around every page, and which page an address means.

import { call } from "./api/client.js";
import { useQuery, useTrouble } from "./api/queries.js";
import { apiKey, identity, may, signOut } from "./api/session.js";
import { html, render, useEffect, useErrorBoundary, useRef } from "./lib/preact.js";
import { link, route } from "./lib/route.js";
import { BuildPage, NewBuildPage } from "./pages/build.js";
import { CreatePage } from "./pages/create.js";
import { KeysPage } from "./pages/keys.js";
import { SandboxesPage } from "./pages/sandboxes.js";
import { SignInPage } from "./pages/sign-in.js";
import { SnapshotsPage } from "./pages/snapshots.js";
import { TemplatePage, TemplatesPage } from "./pages/templates.js";
import { UsagePage } from "./pages/usage.js";
import { VolumesPage } from "./pages/volumes.js";
import { isEmulated, WorkersPage } from "./pages/workers.js";
import { SandboxPage } from "./sandbox/page.js";
import { Empty, Loading, Page } from "./ui/basics.js";
import { Dialogs } from "./ui/dialog.js";
import { Icon } from "./ui/icons.js";
import { Notices } from "./ui/notices.js";

// By an address's first part. `all` is the page without an id, and `one` the page with one.
const ROUTES = {
  sandboxes: { title: "Sandboxes", all: SandboxesPage, one: SandboxPage },
  new: { under: "sandboxes", all: CreatePage },
  templates: { title: "Templates", all: TemplatesPage, one: TemplatePage },
  builds: { under: "templates", all: NewBuildPage, one: BuildPage },
  snapshots: { title: "Snapshots", all: SnapshotsPage },
  volumes: { title: "Volumes", all: VolumesPage },
  usage: { title: "Usage", all: UsagePage },
  keys: { title: "Keys", all: KeysPage },
  workers: { title: "Workers", all: WorkersPage },
};

function App() {
  return apiKey.use() ? html`<${Frame} />` : html`<${SignInPage} />`;
}

function Frame() {
  const { parts, query } = route.use();
  const [section = "sandboxes", id, tab] = parts;
  const asked = useQuery(async (signal) => identity.set(await call("whoami", { signal })), [], {
    everyMs: 5000,
  });
  const me = identity.use();
  const trouble = useTrouble();
  const main = useRef();
  const focusMain = () => main.current.focus({ preventScroll: true });
  useEffect(() => {
    focusMain();
    scrollTo(0, 0);
  }, [section, id]);
  const Shown = ROUTES[section]?.[id ? "one" : "all"] ?? NoSuchPage;
  return html`
    <button class="skip" onClick=${focusMain}>Skip to the content</button>
    <${Sidebar} me=${me} trouble=${trouble} current=${ROUTES[section]?.under ?? section} />
    <main ref=${main} tabindex="-1" class=${trouble ? "stale" : ""}>
      ${
        me
          ? html`
              <${ErrorBoundary} key=${`${section}/${id}`}>
                <${Shown} id=${id} tab=${tab} query=${query} />
              <//>
            `
          : html`<${Loading} error=${asked.error} />`
      }
    </main>
    <${Notices} trouble=${trouble} />
    <${Dialogs} />
  `;
}

function Sidebar({ me, trouble, current }) {
  const workers = useQuery((signal) => call("workers", { signal }), [], { everyMs: 60_000 });
  const [tone, status] = trouble
    ? ["bad", "Not live"]
    : me
      ? ["good", "Live"]
      : ["busy", "Connecting"];
  const entry = ([name, { title }]) =>
    title &&
    html`
      <a href=${link([name])} aria-current=${name === current ? "page" : null}>
        <${Icon} name=${name} />
        ${title}
      </a>
    `;
  return html`
    <header class="sidebar">
      <a class="brand" href=${link([])}>
        <img src="console/icon.svg" alt="" />
        Sandlot
      </a>
      <span class="status ${tone}" role="status" aria-label="Connection">${status}</span>
      <nav aria-label="Sections">${Object.entries(ROUTES).map(entry)}</nav>
      <div class="account">
        ${
          workers.data?.items.some(isEmulated) &&
          html`
            <a class="badge busy" href=${link(["workers"])}>Emulated CPU</a>
          `
        }
        ${
          me &&
          html`
          <p>
            <strong class="clip" title=${me.tenant}>${me.tenant}</strong>
            <span class="clip faint">${me.region}${!may("use") && " · read only"}</span>
          </p>
        `
        }
      </div>
      <button class="sign-out" onClick=${() => signOut()}>Sign out</button>
    </header>
  `;
}

// A page that throws would otherwise freeze, and leave old data under "Live".
function ErrorBoundary({ children }) {
  const [error] = useErrorBoundary((thrown) => reportError(thrown));
  return error
    ? html`<${Empty}><strong>The console cannot show this page.</strong>${error.message}<//>`
    : children;
}

const NoSuchPage = () => html`
  <${Page} title="No such page"><${Empty}><a href=${link([])}>Go to the sandboxes</a><//><//>
`;

document.body.replaceChildren();
render(html`<${App} />`, document.body);
