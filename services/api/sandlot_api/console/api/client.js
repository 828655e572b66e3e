// Calls the HTTP API with this tab's key.

import { ApiError } from "./errors.js";
import { apiKey, signOut } from "./session.js";

const TIMEOUT_MS = 20_000;

// A list in `query` repeats its parameter, and an empty value leaves it out.
function urlOf(path, query = {}) {
  const pairs = Object.entries(query).flatMap(([name, value]) =>
    [value].flat().map((each) => [name, each]),
  );
  const search = String(new URLSearchParams(pairs.filter(([, value]) => value)));
  return new URL(`v1/${path}${search && (path.includes("?") ? "&" : "?")}${search}`, location.href);
}

function refusal(status, body, key) {
  if (status === 401 && key === apiKey.get()) signOut("This key is unknown, revoked or expired.");
  return ApiError.from(status, body);
}

const jsonOf = (answer) => (answer.status === 204 ? null : answer.json());

// `read` takes the body from an answer. The timeout covers that too.
export async function call(path, options = {}) {
  const { method, query, body, headers, signal, timeoutMs = TIMEOUT_MS, read = jsonOf } = options;
  const key = apiKey.get();
  try {
    const answer = await fetch(urlOf(path, query), {
      method,
      body: body && JSON.stringify(body),
      headers: { authorization: `Bearer ${key}`, ...headers },
      signal: AbortSignal.any([AbortSignal.timeout(timeoutMs), signal].filter(Boolean)),
      // Nothing may stay in the cache, whose lock would also make equal requests wait for each
      // other.
      cache: "no-store",
    });
    if (!answer.ok) throw refusal(answer.status, await answer.text(), key);
    return await read(answer);
  } catch (error) {
    throw error instanceof ApiError ? error : new ApiError();
  }
}

// Reads every page of a list that is known to be short.
export async function callAll(path, { query, signal }) {
  const items = [];
  let cursor;
  do {
    const page = await call(path, { query: { ...query, cursor }, signal });
    items.push(...page.items);
    cursor = page.next_cursor;
  } while (cursor);
  return items;
}

// Uploads `file`, or else downloads a Blob. Unlike fetch, XMLHttpRequest reports an upload's
// progress.
export function transfer(path, { query, file, signal, onProgress }) {
  const [key, request] = [apiKey.get(), new XMLHttpRequest()];
  request.open(file ? "PUT" : "GET", urlOf(path, query));
  request.setRequestHeader("authorization", `Bearer ${key}`);
  request.setRequestHeader("cache-control", "no-store");
  request.responseType = "blob";
  (file ? request.upload : request).onprogress = ({ loaded }) => onProgress(loaded);
  signal.addEventListener("abort", () => request.abort());
  return new Promise((resolve, reject) => {
    request.onerror = request.onabort = () =>
      reject(new ApiError({ detail: "the connection broke off" }));
    request.onload = async () => {
      if (request.status < 300) resolve(request.response);
      else reject(refusal(request.status, await request.response.text(), key));
    };
    request.send(file);
  });
}

// A WebSocket can have no header, so the key goes as a subprotocol.
export function openSocket(path, query) {
  const socket = new WebSocket(urlOf(path, query).href.replace(/^http/, "ws"), [
    "sandlot",
    `key.${apiKey.get()}`,
  ]);
  socket.binaryType = "arraybuffer";
  return socket;
}
