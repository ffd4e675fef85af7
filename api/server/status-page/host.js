// Shows `/v1/status`: the queue, the capacity, the tiers and the pools.

import { byId, element, mebibytes, show, state, table } from "./elements.js";

export function showHost({ version, tiers, pools, tasks, host }) {
  byId("version").textContent = version;
  const isWell = tiers.every((tier) => tier.error === null);
  show("readiness", element("span", isWell ? "good" : "bad", isWell ? "● All tiers work" : "▲ A tier is failing"));
  show("tiles", tile("Queued", tasks.queued), tile("Running", tasks.running), ...gauges(host));
  show("tiers", table(["Tier", "Runs on", "Boundary"], tiers.map(tierRow)));
  const headings = ["Image", "Tier", "Size", "Ready", "Hits", "Memory", "State"];
  show("pools", table(headings, pools.map(poolRow), "There is no pool."));
}

function tile(name, amount, ...more) {
  return element("div", "tile", element("span", "faint", name), element("strong", "", ...[amount].flat()), ...more);
}

function gauges(host) {
  if (host === null) return [];
  return [["CPUs", "cpus", String], ["Memory", "memory_mib", mebibytes], ["Disk", "disk_mib", mebibytes]].map(
    ([name, field, spell]) => {
      const [value, max] = [host.reserved[field], host.capacity[field]];
      const bar = Object.assign(element("progress"), { max, value, ariaLabel: name });
      return tile(`${name} reserved`, [spell(value), element("span", "faint", ` of ${spell(max)}`)], bar);
    },
  );
}

function tierRow({ tier, runtime, versions, error }) {
  if (runtime === null) return [tier, element("span", "faint", "disabled"), ""];
  const name = runtime === "firecracker" ? "Firecracker" : "gVisor";
  if (error !== null) return [tier, name, element("p", "bad", error)];
  let boundary = element("p", "", "A kernel in user space");
  if (runtime === "firecracker") boundary = element("p", "", `A microVM with Linux ${versions.guest_kernel}`);
  else if (tier === "untrusted") boundary = element("p", "weak", "A kernel in user space: weaker than a microVM");
  return [tier, `${name} ${versions.runtime}`, boundary];
}

function poolRow({ image, tier, size, ready, target, hits, misses, charged_mib, error, state: condition }) {
  const share = hits + misses > 0 ? `${Math.round((100 * hits) / (hits + misses))}%` : "";
  const told = element("div", "", state(condition), error && element("p", "bad", error.message));
  return [image, tier, size, `${ready} of ${target}`, share, mebibytes(charged_mib), told];
}
