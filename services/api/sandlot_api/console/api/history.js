// The end of a history, kept up to date, with a way back to its older events.

import { useRef, useState } from "../lib/preact.js";
import { call } from "./client.js";
import { PATIENCE_MS, poll, refresh, useTask } from "./queries.js";

const WAIT_S = 5;
// So many new events are kept beyond those that the reader has asked for. Older ones can be loaded
// again.
const MAX_LIVE_EVENTS = 1500;

// `events` is oldest first, and undefined until the first page has come. `loadOlder` is null at the
// start. `region` is the one that has this history, if that may be another than the console's.
export function useHistory(filter, pageSize, region) {
  const [state, setState] = useState({});
  const history = useRef();
  const id = JSON.stringify(filter);
  useTask((signal) => {
    const show = (error) =>
      signal.aborted || setState({ id, error, events: made.events, hasOlder: made.hasOlder });
    const made = (history.current = new History(filter, pageSize, region, signal, show));
    poll(() => made.advance(), { signal, onError: show, patienceMs: WAIT_S * 1000 + PATIENCE_MS });
  }, [filter, region]);
  if (state.id !== id) return {};
  return { ...state, loadOlder: state.hasOlder ? () => history.current.loadOlder() : null };
}

class History {
  #cursor = null;
  #room = MAX_LIVE_EVENTS;

  constructor(filter, pageSize, region, signal, onChange) {
    Object.assign(this, { filter, pageSize, region, signal, onChange });
  }

  async advance() {
    await (this.#cursor ? this.#follow() : this.#start());
    this.onChange();
    return 0;
  }

  async loadOlder() {
    const [first] = this.events;
    const page = await this.#page({ order: "newest", cursor: first.cursor, limit: this.pageSize });
    if (first !== this.events[0]) return;
    this.events = [...page.items.reverse(), ...this.events];
    this.hasOlder = Boolean(page.next_cursor);
    this.#room = this.events.length + MAX_LIVE_EVENTS;
    this.onChange();
  }

  async #start() {
    // The cursor comes first, so that no event falls between the page and what follows it.
    const headers = this.region && { "sandlot-region": this.region };
    const { cursor } = await call("events/cursor", { headers, signal: this.signal });
    const page = await this.#page({ order: "newest", limit: this.pageSize });
    [this.#cursor, this.events, this.hasOlder] = [
      cursor,
      page.items.reverse(),
      Boolean(page.next_cursor),
    ];
  }

  async #follow() {
    const page = await this.#page({ cursor: this.#cursor, wait: WAIT_S, limit: 1000 }).catch(
      (error) => {
        if (error.status !== 410) throw error;
      },
    );
    // The cursor has expired, or more than a page has come while the tab was hidden.
    if (!page || (page.items.length && page.next_cursor)) {
      await this.#start();
      return refresh();
    }
    this.#cursor = page.items.at(-1)?.cursor ?? page.next_cursor;
    const known = new Set(this.events.map((each) => each.id));
    const fresh = page.items.filter((each) => !known.has(each.id));
    if (!fresh.length) return;
    this.hasOlder ||= this.events.length + fresh.length > this.#room;
    this.events = [...this.events, ...fresh].slice(-this.#room);
    if (fresh.some((each) => /^(sandbox|operation)\./.test(each.type))) refresh();
  }

  #page(query) {
    return call("events", { query: { ...this.filter, ...query }, signal: this.signal });
  }
}
