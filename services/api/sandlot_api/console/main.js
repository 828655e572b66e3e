import { forgetKey, hasKey, keepKey, operate } from "./api.js";
import { button, showDetail } from "./detail.js";
import { byId, complain, tinted } from "./dom.js";
import { showOverview } from "./overview.js";

let overview = new AbortController();
let detail = new AbortController();

// A browser opens only six connections to one host, so a tab in the background closes its streams.
const isWatched = () => hasKey() && !document.hidden;

function show() {
  overview.abort();
  overview = new AbortController();
  byId("sign-in").hidden = hasKey();
  byId("sign-out").hidden = document.querySelector("main").hidden = !hasKey();
  for (const id of ["link", "sandboxes", "latency", "workers"]) byId(id).replaceChildren();
  if (isWatched()) showOverview(overview.signal).catch(complain);
  choose();
}

function choose() {
  detail.abort();
  detail = new AbortController();
  byId("detail").replaceChildren(tinted("faint", "Choose a sandbox to see its history."));
  const id = location.hash.slice(1);
  if (isWatched() && /^\w[\w.-]*$/.test(id)) showDetail(id, detail.signal).catch(complain);
}

function signOut() {
  forgetKey();
  show();
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  if (!/^[!-~]+$/.test(key)) return complain(new Error("That is not an API key."));
  keepKey(key);
  byId("key").value = "";
  complain(null);
  show();
});
byId("sign-out").addEventListener("click", signOut);
byId("create").replaceWith(
  button("Create", true, async () => (location.hash = (await operate("POST", "sandboxes")).sandbox_id)),
);
addEventListener("unauthorized", ({ detail: why }) => {
  signOut();
  complain(new Error(why));
});
addEventListener("hashchange", () => {
  complain(null);
  choose();
});
document.addEventListener("visibilitychange", show);
show();
