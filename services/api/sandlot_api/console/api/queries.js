// Keeps what a page shows up to date, and knows when that fails.

import { useEffect, useState } from "../lib/preact.js";
import { store } from "../lib/store.js";
import { ApiError } from "./errors.js";

// After so long without an answer, the page no longer counts as live.
export const PATIENCE_MS = 5000;
const RETRY_MS = 2000;
const MIN_PAUSE_MS = 250;
// A read during which the computer slept seems to have taken hours.
const MAX_BACKOFF_MS = 10_000;

const refreshes = store(0);
// Each poll that fails or is late, with its error and when it last succeeded.
const troubles = store([]);

// Makes every poll read again at once.
export const refresh = () => refreshes.set(refreshes.get() + 1);
document.addEventListener("visibilitychange", refresh);

// The trouble of the poll whose data is oldest, if any has one.
export const useTrouble = () =>
  troubles.use().toSorted((a, b) => (a.readAt ?? Date.now()) - (b.readAt ?? Date.now()))[0];

function setTrouble(signal, trouble) {
  const others = troubles.get().filter((each) => each.signal !== signal);
  if (trouble && !signal.aborted) troubles.set([...others, { signal, ...trouble }]);
  else if (others.length < troubles.get().length) troubles.set(others);
}

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

function sleepUntilRefresh(ms) {
  return new Promise((resolve) => {
    const wake = () => {
      unsubscribe();
      clearTimeout(timer);
      resolve();
    };
    const [unsubscribe, timer] = [refreshes.subscribe(wake), setTimeout(wake, ms)];
  });
}

// Calls `read` again and again while the tab is visible, and `onError` if it fails or is late.
// `read` returns how long to wait. The trouble of one that `isLocal` does not mark the whole page
// as stale.
export async function poll(read, { signal, onError, patienceMs = PATIENCE_MS, isLocal = false }) {
  let readAt;
  const fail = (error) => {
    if (signal.aborted) return;
    setTrouble(signal, error.isTransient && !isLocal && { error, readAt });
    onError(error);
  };
  signal.addEventListener("abort", () => setTrouble(signal, null));
  while (!signal.aborted) {
    const [startedAt, seen] = [Date.now(), refreshes.get()];
    let pauseMs = RETRY_MS;
    if (!document.hidden) {
      const late = setTimeout(() => fail(new ApiError()), patienceMs);
      try {
        pauseMs = await read();
        readAt = Date.now();
        setTrouble(signal, null);
      } catch (error) {
        fail(error);
      }
      clearTimeout(late);
    }
    // A read that is slow is made less often, so that an open tab cannot keep the API busy.
    const restMs = pauseMs && Math.max(pauseMs, Math.min(Date.now() - startedAt, MAX_BACKOFF_MS));
    await sleep(MIN_PAUSE_MS);
    if (refreshes.get() === seen) await sleepUntilRefresh(restMs);
  }
}

// Runs `start` with a signal that aborts when `deps` change or the component goes.
export function useTask(start, deps) {
  useEffect(() => {
    const running = new AbortController();
    start(running.signal);
    return () => running.abort();
  }, [JSON.stringify(deps)]);
}

// Polls `load`. `data` outlasts a transient `error`, and `previous` is the data from before `deps`
// changed. `everyMs` may be a function of the data, and the other options are those of `poll`.
export function useQuery(load, deps, { everyMs = 3000, ...options } = {}) {
  const [state, setState] = useState({});
  const id = JSON.stringify(deps);
  useTask((signal) => {
    let data;
    const read = async () => {
      data = await load(signal);
      if (!signal.aborted) setState({ id, data });
      return typeof everyMs === "function" ? everyMs(data) : everyMs;
    };
    const onError = (error) => {
      if (!error.isTransient) data = undefined;
      setState({ id, error, data });
    };
    poll(read, { signal, onError, ...options });
  }, deps);
  return state.id === id ? state : { previous: state.data };
}

// Calls `load` once for `deps`, and again only on `reload`. A call into a sandbox would keep it
// awake if polled.
export function useOnce(load, deps) {
  const [state, setState] = useState({});
  const [round, setRound] = useState(0);
  const id = JSON.stringify(deps);
  useTask(
    async (signal) => {
      const outcome = await load(signal).then(
        (data) => ({ data }),
        (error) => ({ error }),
      );
      if (!signal.aborted) setState({ id, ...outcome });
    },
    [id, round],
  );
  return { ...(state.id === id && state), reload: () => setRound((count) => count + 1) };
}
