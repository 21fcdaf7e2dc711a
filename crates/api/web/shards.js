// The map of the shards, in the order of their items, and what each worker holds.
//
// The cells of one state are one path, so a thousand shards take as many elements as three.

import { h } from "./dom.js";
import { counted, number } from "./format.js";
import { badge, bar, explorable, panel } from "./parts.js";

/** @import { View } from "./dom.js" */
/** @import { RunSummary, Shard, ShardGroup, Shards } from "./types.js" */

const STATES = ["Succeeded", "Failed", "Unfinished", "Draining", "Running", "Waiting"];
const MIN_COLUMNS = 16;
/** The map is about so many times as wide as it is high. */
const ASPECT = 4;
/** Of a cell's pitch. The rest is the gap. */
const CELL = 0.84;

/** @param {ShardGroup[]} groups */
const sum = (groups) => groups.reduce((total, group) => total + group.count, 0);

/** @param {ShardGroup[]} groups @returns {[string, number][]} */
const byState = (groups) =>
  STATES.map((state) => [state, sum(groups.filter((group) => group.state === state))]);

/**
 * A shard that was halted before any pod failed counts as Failed. In red it would hide those with failures.
 * @param {Shards} shards
 * @returns {Shards}
 */
function withUnfinished({ total, groups, items }) {
  const isUnfinished = (/** @type {Shard} */ shard) =>
    shard.state === "Failed" && shard.failed === 0 && shard.items !== null;
  const count = items.filter(isUnfinished).length;
  return {
    total,
    groups: [
      ...groups,
      { state: "Failed", worker: null, count: -count },
      { state: "Unfinished", worker: null, count },
    ],
    items: items.map((shard) => (isUnfinished(shard) ? { ...shard, state: "Unfinished" } : shard)),
  };
}

/** @param {Shard} shard */
function describe({ id, state, worker, items, pods, finished, failed }) {
  const range = items ? `items ${number(items[0])} to ${number(items[1])}` : "the root";
  const ended = `${number(finished)} of ${counted(pods, "pod")} ended${failed ? `, ${number(failed)} failed` : ""}`;
  return `Shard ${id}, ${range}: ${state}${worker ? ` on ${worker}` : ""}. ${ended}.`;
}

/** @param {() => void} redraw @returns {(summary: RunSummary) => View} */
export function shards(redraw) {
  /** @type {number | null} */
  let at = null;
  /** The worker whose shards stand out. @type {string | null} */
  let singled = null;
  const move = (/** @type {number | null} */ to) => {
    at = to;
    redraw();
  };

  /** @param {Shard[]} items */
  const map = (items) => {
    const columns = Math.max(MIN_COLUMNS, Math.ceil(Math.sqrt(items.length * ASPECT)));
    const rows = Math.ceil(items.length / columns);
    /** @param {(shard: Shard, index: number) => number} share How much of each cell to cover, from below. */
    const cells = (share) =>
      items
        .map((shard, index) => {
          const height = CELL * share(shard, index);
          return height
            ? `M${index % columns} ${Math.floor(index / columns) + CELL}h${CELL}v${-height}h${-CELL}z`
            : "";
        })
        .join("");
    const filled = (/** @type {Shard} */ shard) =>
      ["Succeeded", "Failed", "Unfinished"].includes(shard.state) ? 1 : shard.finished / (shard.pods || 1);
    const layers = STATES.flatMap((state) => [
      h("path.cell", { "data-state": state, d: cells((shard) => Number(shard.state === state)) }),
      h("path.fill", {
        "data-state": state,
        d: cells((shard) => (shard.state === state ? filled(shard) : 0)),
      }),
    ]);
    // A shard that goes on in spite of failures gets a red cap.
    const isHurt = (/** @type {Shard} */ shard) => shard.failed > 0 && shard.state !== "Failed";
    const caps = { "data-state": "Failed", transform: `translate(0 ${-CELL * 0.85})` };
    const locate = (/** @type {number} */ x, /** @type {number} */ y) =>
      Math.floor(y * rows) * columns + Math.floor(x * columns);
    return h(
      "svg.map",
      {
        viewBox: `0 0 ${columns - 1 + CELL} ${rows - 1 + CELL}`,
        ...explorable({ label: "Map of the shards", count: items.length, columns, at, locate, move }),
      },
      layers,
      h("path.fill", { ...caps, d: cells((shard) => (isHurt(shard) ? 0.15 : 0)) }),
      h("path.veil", { d: cells((shard) => Number(singled !== null && shard.worker !== singled)) }),
      h("path.cursor", { d: cells((_, index) => Number(index === at)) }),
    );
  };

  /** @param {string} worker @param {ShardGroup[]} groups @param {number} most */
  const lane = (worker, groups, most) => {
    const onclick = () => {
      singled = singled === worker ? null : worker;
      redraw();
    };
    const held = byState(groups).filter(([, count]) => count > 0);
    const title = `${worker}: ${held.map(([state, count]) => `${number(count)} ${state}`).join(", ")}`;
    const props = { key: worker, type: "button", title, "aria-pressed": String(singled === worker), onclick };
    return h("button", props, h("span", {}, worker), bar(held, most), h("span", {}, number(sum(groups))));
  };

  return (summary) => {
    const { total, groups, items } = withUnfinished(summary.shards);
    if (total === 0) return panel("shards", "Shards", "", h("p.empty", {}, "The run has no shard yet."));
    const workers = [...new Set(groups.flatMap((group) => group.worker ?? []))].sort();
    const held = (/** @type {string} */ worker) => groups.filter((group) => group.worker === worker);
    const most = Math.max(...workers.map((worker) => sum(held(worker))));
    if (singled !== null && !workers.includes(singled)) singled = null;
    const chosen = items[at ?? -1];
    const legend = byState(groups).map(
      ([state, count]) => count > 0 && badge(state, `${number(count)} ${state.toLowerCase()}`),
    );
    return panel(
      "shards",
      "Shards",
      items.length < total
        ? `The first ${number(items.length)} of ${number(total)}`
        : counted(total, "shard"),
      map(items),
      h("p.legend", {}, !chosen && legend, h("span", { "aria-live": "polite" }, chosen && describe(chosen))),
      h(
        "div.workers",
        {},
        workers.map((worker) => lane(worker, held(worker), most)),
      ),
    );
  };
}
