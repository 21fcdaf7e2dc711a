// Numbers, times and names as the page writes them.

/** @import { Counts, RunBrief } from "./types.js" */

const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const ROUGH = new Intl.NumberFormat("en", { maximumSignificantDigits: 2 });
const MOMENT = new Intl.DateTimeFormat("en", { dateStyle: "medium", timeStyle: "medium", hourCycle: "h23" });
const CLOCK = new Intl.DateTimeFormat("en", { timeStyle: "medium", hourCycle: "h23" });

/** @param {number} value */
export const number = (value) => (value < 10 ? ROUGH : WHOLE).format(value);

/** @param {number} count @param {string} noun */
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

/** @param {string | null | undefined} time */
export const moment = (time) => (time ? MOMENT.format(Date.parse(time)) : "");

/** @param {number} milliseconds */
export const clock = (milliseconds) => CLOCK.format(milliseconds);

/** @param {number} seconds */
export function duration(seconds) {
  const whole = Math.max(0, Math.round(seconds));
  const [minutes, hours] = [Math.floor(whole / 60), Math.floor(whole / 3600)];
  if (hours >= 24) return `${Math.floor(hours / 24)}d ${hours % 24}h`;
  if (hours) return `${hours}h ${minutes % 60}m`;
  return minutes ? `${minutes}m ${whole % 60}s` : `${whole}s`;
}

/**
 * @param {{startedAt?: string | null, finishedAt?: string | null}} span
 * @param {string} now
 */
export function elapsed({ startedAt, finishedAt }, now) {
  return startedAt ? duration((Date.parse(finishedAt ?? now) - Date.parse(startedAt)) / 1000) : "";
}

/** @param {Counts} counts */
export const failures = (counts) => counts.failed + counts.error;

/** @param {Counts} counts */
export const finished = (counts) => counts.succeeded + counts.skipped + counts.omitted + failures(counts);

/** @param {string} phase */
export const hasEnded = (phase) => phase !== "Pending" && phase !== "Running" && phase !== "";

/** A run's phase, or what was asked of it while it is still Running. @param {RunBrief} run */
export function standing(run) {
  if (hasEnded(run.phase)) return run.phase;
  if (run.shutdown) return run.shutdown === "Stop" ? "Stopping" : "Terminating";
  return run.suspended ? "Suspended" : run.phase || "Pending";
}

/** A node's name without the workflow's, which all of them start with. @param {string} name @param {string} workflow */
export function shortName(name, workflow) {
  const rest = name.startsWith(workflow) ? name.slice(workflow.length) : name;
  return /^(?:\[\d+\])?\.(.+)/s.exec(rest)?.[1] ?? name;
}
