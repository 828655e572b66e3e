// The API's errors and causes of failure, in words for a person.

import { capital, words } from "../lib/format.js";

const CAUSES = {
  no_capacity: "No worker had room",
  quota_exceeded: "The quota had no room",
  worker_lost: "Its worker stopped answering",
  region_lost: "A region was lost",
  region_refused: "The other region refused it",
  region_unreachable: "The other region did not answer",
  start_failed: "The VM did not start",
  vm_lost: "Its VM was lost",
  host_out_of_memory: "Its host is short of memory",
  host_disk_full: "Its host's disk is full",
  store_full: "The object store is full",
  store_unreachable: "The object store did not answer",
  snapshot_incompatible: "No worker can load the snapshot",
  vmm_exited: "Its VM crashed or was killed",
  guest_shutdown: "The guest powered off",
  guest_panic: "The guest's kernel panicked",
  guest_unresponsive: "The guest stopped answering",
  not_idle: "It was in use",
  wrong_state: "Its state did not allow it",
};
// The API ends a `wrong_state` with the HTTP call that mends it. The console has buttons for those.
const ADVICE_FOR_PROGRAMS = /; [^;]*\b(GET|POST|DELETE) \/v1\/.*/s;

export const causeOf = (code) => CAUSES[code] ?? capital(words(code));
export const messageOf = (code, text) =>
  code === "wrong_state" ? text.replace(ADVICE_FOR_PROGRAMS, "") : text;

// `status` is 0 if no answer came.
export class ApiError extends Error {
  constructor({ status = 0, code, detail = "Sandlot is not answering." } = {}) {
    super(messageOf(code, detail));
    Object.assign(this, { status, code });
  }

  // Whether the same request may succeed later.
  get isTransient() {
    return [0, 408, 500, 502, 503, 504].includes(this.status) || this.code === "rate_limited";
  }

  // The body is a problem, unless a proxy in front of the API has answered.
  static from(status, body) {
    const unexplained = { status, detail: `Sandlot is not answering (error ${status}).` };
    try {
      return new ApiError({ ...unexplained, ...JSON.parse(body), status });
    } catch {
      return new ApiError(unexplained);
    }
  }
}

export const sentence = ({ message }) => capital(message) + (/[.?!]$/.test(message) ? "" : ".");
