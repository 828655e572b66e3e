// Calls the HTTP API with this tab's key.

const ITEM = "sandlot-key";

export const hasKey = () => sessionStorage.getItem(ITEM) !== null;
export const keepKey = (key) => sessionStorage.setItem(ITEM, key);
export const forgetKey = () => sessionStorage.removeItem(ITEM);
export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

async function send(path, { headers, ...options }) {
  const authorization = `Bearer ${sessionStorage.getItem(ITEM)}`;
  const answer = await fetch(`v1/${path}`, { ...options, headers: { authorization, ...headers } });
  if (answer.ok) return answer;
  const problem = await answer.json().catch(() => ({ detail: `The API answered ${answer.status}.` }));
  if (answer.status === 401) dispatchEvent(new CustomEvent("unauthorized", { detail: problem.detail }));
  throw Object.assign(new Error(problem.detail), { status: answer.status });
}

export async function call(path, options = {}) {
  return (await send(path, options)).json();
}

// Reads pages until it has `most` items. A page can be short, because its bytes are limited too.
export async function list(path, most, options) {
  const items = [];
  let cursor = "";
  do {
    const limit = Math.min(most - items.length, 1000);
    const page = await call(`${path}&limit=${limit}${cursor && `&cursor=${encodeURIComponent(cursor)}`}`, options);
    items.push(...page.items);
    cursor = page.next_cursor;
  } while (cursor && items.length < most);
  return { items, next_cursor: cursor };
}

export async function operate(method, path, body) {
  let operation = await call(`${path}?wait=50`, { method, body: body && JSON.stringify(body) });
  while (!operation.finished_at) operation = await call(`operations/${operation.id}?wait=50`);
  if (operation.error) throw new Error(`${operation.kind}: ${operation.error.message}`);
  return operation;
}

// EventSource cannot send a key, so this reads the stream itself. It resumes until aborted.
export async function follow(query, { signal, onEvents, onLink = () => {} }) {
  const parameters = new URLSearchParams(query);
  while (!signal.aborted) {
    try {
      const answer = await send(`events?${parameters}`, { signal, headers: { accept: "text/event-stream" } });
      onLink(true);
      const reader = answer.body.pipeThrough(new TextDecoderStream()).getReader();
      for (let rest = "", piece; !(piece = await reader.read()).done; ) {
        const frames = (rest + piece.value).split("\n\n");
        rest = frames.pop();
        const values = (field) =>
          frames.map((frame) => frame.match(`(?:^|\\n)${field}: ([^\\n]*)`)?.[1]).filter(Boolean);
        for (const cursor of values("id")) parameters.set("cursor", cursor);
        const events = values("data").map((each) => JSON.parse(each)).filter((each) => each.cursor);
        if (events.length) onEvents(events);
      }
    } catch (error) {
      if (error.status >= 400 && error.status < 429) throw error;
    }
    if (!signal.aborted) onLink(false);
    await sleep(1000);
  }
}

// Runs `work` now, at least every `everyMs`, and whenever the returned function is called. Runs never overlap.
export function repeated(work, everyMs, signal, onError) {
  let nudged;
  (async () => {
    while (!signal.aborted) {
      const next = new Promise((resolve) => (nudged = resolve));
      // Network and server errors are retried silently, because the header already shows that the API is down.
      await work().catch((error) => (error.status < 429 ? onError(error) : sleep(1000).then(nudged)));
      await Promise.all([sleep(300), Promise.race([next, sleep(everyMs)])]);
    }
  })();
  return () => nudged();
}
