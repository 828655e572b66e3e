// The words in the filter of sandboxes. Their order does not matter.

export const STATES = ["creating", "running", "paused", "suspended", "failed", "deleted"];

const termsOf = (text) => text.match(/(?:"[^"]*"?|[^\s"])+/g) ?? [];
const isState = (term) => STATES.includes(term.toLowerCase());

// A state's name means that state, and KEY=VALUE that metadata. Any other word, or one in quotes,
// is searched for.
export function parseFilter(text) {
  const filter = { state: [], metadata: [], search: [] };
  for (const term of termsOf(text)) {
    if (isState(term)) filter.state.push(term.toLowerCase());
    else filter[/^[^"=]+=./.test(term) ? "metadata" : "search"].push(term.replaceAll('"', ""));
  }
  return filter;
}

// The same filter with this state alone, or with none.
export function withState(text, state) {
  return [...termsOf(text).filter((term) => !isState(term)), state].filter(Boolean).join(" ");
}
