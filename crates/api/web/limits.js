// The form that changes a run's limits. A field that is left empty changes nothing.

import { h } from "./dom.js";
import { field } from "./parts.js";

const LABELS = {
  template: "Template, or none for the workflow",
  parallelism: "Parallelism",
  deadlineSeconds: "Deadline, in seconds from its start",
  priority: "Priority",
  failureBudget: "Failure budget, as in 25 or 0.5%",
  pool: "Pods of its pool",
};
/** @typedef {keyof typeof LABELS} Name */
/** @type {Name[]} */
const OF_WORKFLOW = ["template", "parallelism", "deadlineSeconds", "priority"];
/** @type {Name[]} */
const OF_TEMPLATE = ["template", "parallelism", "failureBudget", "pool"];

/** @param {() => void} redraw */
export function limitsForm(redraw) {
  /** @type {Partial<Record<Name, string>>} */
  const typed = {};
  const shown = () => (typed.template ? OF_TEMPLATE : OF_WORKFLOW);
  const isNumber = (/** @type {Name} */ name) => name !== "template" && name !== "failureBudget";

  const input = (/** @type {Name} */ name) => {
    const change = (/** @type {string} */ text) => {
      typed[name] = text;
      redraw();
    };
    const pattern = isNumber(name) ? "-?[0-9]+" : undefined;
    return h("label", { key: name }, LABELS[name], field(LABELS[name], typed[name] ?? "", change, { pattern, placeholder: "" }));
  };

  return {
    fields: () => h("div.limits", {}, shown().map(input)),
    request: () => {
      const given = shown().filter((name) => typed[name]);
      return Object.fromEntries(given.map((name) => [name, isNumber(name) ? Number(typed[name]) : typed[name]]));
    },
  };
}
