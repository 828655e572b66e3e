// A value that the whole page shares. A component that calls `use` is drawn again when it changes.

import { useLayoutEffect, useReducer } from "./preact.js";

export function store(value) {
  const listeners = new Set();
  const subscribe = (listener) => {
    listeners.add(listener);
    return () => listeners.delete(listener);
  };
  return {
    subscribe,
    get: () => value,
    set(next) {
      value = next;
      for (const listener of listeners) listener();
    },
    use() {
      const [, redraw] = useReducer((count) => count + 1, 0);
      useLayoutEffect(() => subscribe(redraw), []);
      return value;
    },
  };
}
