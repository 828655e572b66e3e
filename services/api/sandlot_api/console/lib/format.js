// Quantities, times and names, for people.

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];
// Made once, because a long timeline would spend most of its time on making them.
const CLOCK = new Intl.DateTimeFormat([], { timeStyle: "medium", hourCycle: "h23" });
const DAY = new Intl.DateTimeFormat([], { dateStyle: "medium" });
const NUMBER = new Intl.NumberFormat("en");

export const number = (value, digits = 1) => NUMBER.format(value.toFixed(digits));
export const count = (amount, noun) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;
export const words = (code) => code.replaceAll(/[_.]/g, " ");
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);

export function bytes(size) {
  const power = Math.min(Math.floor(Math.log2(Math.max(size, 1)) / 10), UNITS.length - 1);
  const value = size / 1024 ** power;
  return `${number(value, value < 100 ? 1 : 0)} ${UNITS[power]}`;
}

export const mebibytes = (size) => bytes(size * 2 ** 20);
export const size = ({ cpus, memory_mib }) => `${count(cpus, "CPU")}, ${mebibytes(memory_mib)}`;

export function duration(seconds) {
  if (seconds < 0.9995) return `${Math.round(Math.max(seconds, 0) * 1000)} ms`;
  if (seconds < 60) return `${number(seconds, seconds < 10 ? 1 : 0)} s`;
  if (seconds < 3600) return `${number(seconds / 60, seconds < 600 ? 1 : 0)} min`;
  return seconds < 2 * 86_400
    ? `${number(seconds / 3600)} h`
    : count(Math.round(seconds / 86_400), "day");
}

export const secondsBetween = (start, end) => (new Date(end) - new Date(start)) / 1000;
export const clock = (time) => CLOCK.format(new Date(time));
export const day = (time) => DAY.format(new Date(time));
export const moment = (time) => `${day(time)}, ${clock(time)}`;

export function relative(time) {
  const seconds = secondsBetween(time, Date.now());
  const minutes = Math.floor(Math.abs(seconds) / 60);
  if (!minutes) return "just now";
  const rounded = duration(minutes < 60 ? minutes * 60 : Math.floor(minutes / 60) * 3600);
  return seconds > 0 ? `${rounded} ago` : `in ${rounded}`;
}

export const nameOf = ({ id, name }) => name ?? id;
export const nameAndId = ({ id, name }) => (name ? `${name} (${id})` : id);
export const pairs = (object) => Object.entries(object).map(([key, value]) => `${key}=${value}`);
