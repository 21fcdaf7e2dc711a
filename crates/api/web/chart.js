// Pods that ended over time, and below that, on its own scale, the pods that were under way.

import { h } from "./dom.js";
import { clock, number } from "./format.js";
import { badge, explorable, panel } from "./parts.js";

/** @import { View } from "./dom.js" */
/** @import { RunSummary, Sample } from "./types.js" */
/** @typedef {{from: number, to: number, succeeded: number, failed: number, active: number}} Period Rates are per second. */

/** The last sample is taken on request, and may follow the one before too closely to give a rate. */
const MIN_PERIOD_MS = 1000;

/** @param {Sample[]} samples @returns {Period[]} */
function periods(samples) {
  const time = (/** @type {Sample} */ sample) => Date.parse(sample.at);
  const last = samples.at(-1);
  const spaced = samples.filter(
    (sample, at) => !last || at === 0 || sample === last || time(last) - time(sample) >= MIN_PERIOD_MS,
  );
  return spaced.flatMap((end, at) => {
    const start = spaced[at - 1];
    if (!start || time(end) <= time(start)) return [];
    // A retry lowers the totals.
    const rate = (/** @type {"succeeded" | "failed"} */ kind) =>
      (1000 * Math.max(0, end[kind] - start[kind])) / (time(end) - time(start));
    return {
      from: time(start),
      to: time(end),
      succeeded: rate("succeeded"),
      failed: rate("failed"),
      active: end.active,
    };
  });
}

/** The next round number whose half is round too. @param {number} value */
function ceiling(value) {
  const unit = 10 ** Math.floor(Math.log10(value || 1));
  return unit * ([1, 2, 3, 4, 6, 8].find((times) => times * unit >= value) ?? 10);
}

/** @param {() => void} redraw @returns {(summary: RunSummary) => View} */
export function chart(redraw) {
  /** @type {number | null} */
  let at = null;
  const move = (/** @type {number | null} */ to) => {
    at = to;
    redraw();
  };

  return ({ throughput }) => {
    const all = periods(throughput);
    const [first, last, chosen] = [all[0], all.at(-1), all[at ?? -1]];
    if (!first || !last)
      return panel("throughput", "Throughput", "", h("p.empty", {}, "Nothing has been measured yet."));
    const peak = Math.max(...all.map((period) => period.succeeded + period.failed));
    const [scale, unit] = peak > 0 && peak < 1 ? [60, "min"] : [1, "s"];
    const x = (/** @type {number} */ time) => (100 * (time - first.from)) / (last.to - first.from);

    /**
     * @param {number[]} ticks From the top of the scale down.
     * @param {[string, (period: Period) => number][]} series Each is stacked on those before it.
     */
    const plot = (ticks, series) => {
      const y = (/** @type {Period} */ period, /** @type {number} */ layers) =>
        100 -
        (100 * series.slice(0, layers).reduce((sum, [, value]) => sum + value(period), 0)) / (ticks[0] || 1);
      const areas = series.map(([state], layer) => {
        const upper = all.map((period) => `V${y(period, layer + 1)}H${x(period.to)}`);
        const lower = all.toReversed().map((period) => `V${y(period, layer)}H${x(period.from)}`);
        return h("path.area", { "data-state": state, d: `M0 100${upper.join("")}${lower.join("")}Z` });
      });
      const rules = h("path.rule", {
        d: ticks.map((_, at) => `M0 ${(100 * at) / (ticks.length - 1)}H100`).join(""),
      });
      const cursor =
        chosen && h("rect", { x: x(chosen.from), width: x(chosen.to) - x(chosen.from), height: 100 });
      return h(
        "div.plot",
        {},
        h(
          "div.ticks",
          {},
          ticks.map((tick) => h("span", {}, number(tick))),
        ),
        h("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" }, rules, areas, cursor),
      );
    };

    const top = ceiling(peak * scale);
    const locate = (/** @type {number} */ across) => all.findIndex((period) => x(period.to) >= 100 * across);
    const label = `Throughput, at most ${number(peak * scale)} pods/${unit}`;
    const picture = h(
      "div.chart",
      explorable({ label, count: all.length, columns: 0, at, locate, move }),
      plot(
        [top, top / 2, 0],
        [
          ["Succeeded", (period) => period.succeeded * scale],
          ["Failed", (period) => period.failed * scale],
        ],
      ),
      plot(
        [ceiling(Math.max(...all.map((period) => period.active))), 0],
        [["Running", (period) => period.active]],
      ),
      h(
        "div.times",
        {},
        [first.from, (first.from + last.to) / 2, last.to].map((time) => h("span", {}, clock(time))),
      ),
    );
    const reading = (/** @type {number | undefined} */ value) =>
      value === undefined ? "" : `${number(value)} `;
    const legend = h(
      "p.legend",
      { "aria-live": "polite" },
      badge("Succeeded", `${reading(chosen && chosen.succeeded * scale)}succeeded/${unit}`),
      badge("Failed", `${reading(chosen && chosen.failed * scale)}failed/${unit}`),
      badge("Running", `${reading(chosen?.active)}under way`),
    );
    const aside = chosen
      ? `${clock(chosen.from)} to ${clock(chosen.to)}`
      : `Peak ${number(peak * scale)} pods/${unit}`;
    return panel("throughput", "Throughput", aside, picture, legend);
  };
}
