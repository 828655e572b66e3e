// Makes text that a guest or a user wrote fit to read.

const ESCAPE_SEQUENCES =
  /\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[()][0-~]|[78=>M])/g;
// Control characters, and those that reorder the text around them.
const INVISIBLE = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

export function printable(text) {
  return text.replace(
    INVISIBLE,
    (each) => `\\u${each.charCodeAt(0).toString(16).padStart(4, "0")}`,
  );
}

// Output without its colours. Of a line that was drawn again and again, as a progress bar is, the
// last is kept.
export function plainOutput(text) {
  const lines = text.replace(ESCAPE_SEQUENCES, "").split("\n");
  return printable(lines.map((line) => line.split("\r").findLast(Boolean) ?? "").join("\n"));
}
