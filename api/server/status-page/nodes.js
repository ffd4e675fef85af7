// Shows `/v1/nodes`.

import { get } from "./api.js";
import { byId, element, mebibytes, show, state, table } from "./elements.js";

// `own` is absent on a single host, and for a key that does not oversee the fleet.
export async function showNodes(own, signal) {
  const nodes = own ? (await get("/v1/nodes?limit=1000", signal)).items : [];
  nodes.sort((one, other) => one.name.localeCompare(other.name));
  const headings = ["Node", "State", "Running", "Free CPUs", "Free memory", "Proved tiers", "Version", "Address"];
  show("nodes", table(headings, nodes.map((node) => row(node, own))));
  byId("fleet").hidden = !own;
}

function row({ id, name, state: condition, running, free, capacity, tiers, version, address }, own) {
  const title = element("span", "", name, id === own ? element("span", "faint", " (serves this page)") : "");
  const offer = [
    `${free.cpus} of ${capacity.cpus}`,
    `${mebibytes(free.memory_mib)} of ${mebibytes(capacity.memory_mib)}`,
    tiers.map(({ tier, runtime }) => `${tier} on ${runtime}`).join(", "),
  ];
  const shown = condition === "down" ? offer.map(() => "") : offer;
  return [title, state(condition), String(running), ...shown, version, address];
}
