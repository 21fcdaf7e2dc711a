// The manifest's steps as a graph. A fan-out is one box, however many items it has.

import { h } from "./dom.js";
import { counted, failures, finished, hasEnded, number } from "./format.js";
import { HEIGHT, PADDING, layOut } from "./layout.js";
import { badge, panel, progress } from "./parts.js";

/** @import { View } from "./dom.js" */
/** @import { Layout } from "./layout.js" */
/** @import { Counts, RunSummary, Step } from "./types.js" */

/** More cannot be read, and a generated DAG may have thousands of tasks. */
const MAX_STEPS = 200;

/** Pointing at the chart redraws the page, which should not lay the graph out again. @type {WeakMap<Step[], Layout>} */
const layouts = new WeakMap();

/**
 * @param {RunSummary} summary
 * @param {(step: string) => void} choose
 */
export function graph({ steps, run }, choose) {
  const layout = layouts.get(steps) ?? layOut(mostTelling(steps));
  layouts.set(steps, layout);
  const isOver = hasEnded(run.phase);
  /** A step inside a fan-out may be called again until the fan-out has ended. @type {Map<number | null, string>} */
  const states = new Map();
  const growing = new Set();
  for (const { id, parent, fanout, counts } of steps) {
    if (growing.has(parent) || (fanout && finished(counts) < counts.total)) growing.add(id);
    states.set(id, state(counts, isOver, growing.has(parent)));
  }

  /** @param {Layout} layout @returns {View} */
  const sheet = ({ boxes, edges, width, height }) =>
    h(
      "div.sheet",
      { style: { width: `${width}px`, height: `${height}px` } },
      h("svg", { width, height, "aria-hidden": "true" }, h("path", { d: edges })),
      boxes.map(({ step, x, y, width, height, inner }) =>
        h(
          step.fanout ? "div.step.fanout" : "div.step",
          {
            key: step.id,
            "data-state": states.get(step.id),
            style: { left: `${x}px`, top: `${y}px`, width: `${width}px`, height: `${height}px` },
          },
          face(step, states.get(step.id) ?? "", choose),
          inner && sheet(inner),
        ),
      ),
    );

  const aside =
    steps.length > MAX_STEPS && `${MAX_STEPS} of ${number(steps.length)} steps: failed and running first`;
  const style = { "--face": `${HEIGHT}px`, "--padding": `${PADDING}px` };
  const body = steps.length
    ? h("div.graph", { style }, sheet(layout))
    : h("p.empty", {}, "No step is known yet.");
  return panel("steps", "Steps", aside, body);
}

/** @param {Step[]} steps */
function mostTelling(steps) {
  if (steps.length <= MAX_STEPS) return steps;
  const byId = new Map(steps.map((step) => [step.id, step]));
  const urgency = (/** @type {Step} */ { counts }) =>
    failures(counts) ? 2 : Math.sign(counts.running + counts.pending);
  const kept = new Set();
  for (const step of steps.toSorted((a, b) => urgency(b) - urgency(a))) {
    if (kept.size >= MAX_STEPS) break;
    /** @type {Step | undefined} */
    let at = step;
    for (; at; at = byId.get(at.parent ?? -1)) kept.add(at);
  }
  return steps.filter((step) => kept.has(step));
}

/** @param {Counts} counts @param {boolean} isOver @param {boolean} mayGrow */
function state(counts, isOver, mayGrow) {
  if (counts.running) return "Running";
  if (counts.pending) return finished(counts) ? "Running" : "Pending";
  if ((counts.unstarted || (mayGrow && counts.total)) && !isOver && !failures(counts)) return "Waiting";
  if (failures(counts)) return "Failed";
  if (counts.succeeded) return counts.unstarted ? "Halted" : "Succeeded";
  if (counts.skipped) return "Skipped";
  return counts.omitted ? "Omitted" : "Not started";
}

/**
 * @param {Step} step
 * @param {string} now Its state.
 * @param {(step: string) => void} choose
 */
function face({ name, template, kind, fanout, hook, counts }, now, choose) {
  const failed = failures(counts);
  const isMany = counts.total > 1 || (fanout && counts.total > 0);
  const tag = fanout
    ? counts.total
      ? counted(counts.total, "item")
      : "loop"
    : hook
      ? "hook"
      : kind !== "Pod" && kind;
  const tally = h(
    "span.tally",
    {},
    h("span", {}, `${number(finished(counts))} ended`),
    failed > 0
      ? h("span.bad", {}, `${number(failed)} failed`)
      : counts.running > 0 && h("span", {}, `${number(counts.running)} running`),
  );
  return h(
    "button",
    {
      type: "button",
      title: `${name}: ${now}. Its template is ${template || "inline"}.`,
      onclick: () => choose(name),
    },
    h("span.name", {}, badge(now, name), tag && h("span.muted", {}, tag)),
    isMany && progress(counts),
    isMany ? tally : h("span.tally", {}, h("span", {}, now), h("span", {}, template !== name && template)),
  );
}
