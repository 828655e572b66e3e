// Requests that change something, and the operations that they start.

import { count } from "../lib/format.js";
import { notify } from "../ui/notices.js";
import { call } from "./client.js";
import { causeOf, messageOf } from "./errors.js";
import { poll, refresh } from "./queries.js";
import { apiKey } from "./session.js";

const REPEAT_WITHIN_MS = 10 * 60_000;

// The last request, unless it has had a definite answer.
let unanswered = null;

// A request that repeats one without an answer has the same idempotency key, so it cannot act
// twice.
export async function change(method, path, { body, ...options } = {}) {
  const request = JSON.stringify([method, path, body]);
  if (unanswered?.request !== request || Date.now() > unanswered.at + REPEAT_WITHIN_MS) {
    unanswered = {
      request,
      at: Date.now(),
      key: crypto.getRandomValues(new Uint32Array(4)).join("-"),
    };
  }
  try {
    const answer = await call(path, {
      method,
      body,
      headers: { "idempotency-key": unanswered.key },
      ...options,
    });
    unanswered = null;
    return answer;
  } catch (error) {
    if (!error.isTransient) unanswered = null;
    throw error;
  } finally {
    refresh();
  }
}

// Returns once the operation is accepted. A notice tells of its end, on whichever page the user
// then is.
export async function operate(method, path, { body, what }) {
  const accepted = await change(method, path, { body });
  const following = new AbortController();
  following.signal.addEventListener(
    "abort",
    apiKey.subscribe(() => following.abort()),
  );
  const read = async () => {
    const operation = await call(`operations/${accepted.id}`, { signal: following.signal });
    if (operation.finished_at) {
      following.abort();
      refresh();
      notify(noticeOf(operation, what));
    }
    return 500;
  };
  poll(read, {
    signal: following.signal,
    onError: (error) => error.isTransient || following.abort(),
  });
  return accepted;
}

function noticeOf({ state, error, result }, what) {
  if (state === "canceled") return { title: `${what}: canceled` };
  const failure = error ?? result.errors?.[0];
  if (!failure) return { tone: "good", title: `${what}: done` };
  const outcome = error ? "failed" : `${count(result.errors.length, "fork")} did not start`;
  const text = `${causeOf(failure.code)}: ${messageOf(failure.code, failure.message)}`;
  return { tone: "bad", title: `${what}: ${outcome}`, text };
}

export const cancel = (operationId) => change("POST", `operations/${operationId}/cancel`);
