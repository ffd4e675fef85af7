// Builds elements. Every string goes in as text, because guests and tenants choose most of them.

const TONES = {
  succeeded: "good", full: "good", running: "busy", filling: "busy", queued: "weak", limited: "weak",
  paused: "faint", cancelled: "faint", up: "good", draining: "weak", drained: "faint",
};

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter((child) => child !== null));
  return made;
}

// These characters would turn the text around them back to front.
export const plain = (text) => text.replace(/[\u202a-\u202e\u2066-\u2069]/g, "\ufffd");
export const code = (text) => element("code", "", plain(text.slice(0, 2000)));
export const words = (name) => name.replaceAll("_", " ");
export const state = (name) => element("span", TONES[name] ?? "bad", words(name));
export const destination = ({ host, port }) => code(port === null ? host : `${host}:${port}`);
export const clock = (time) => (time ? new Date(time).toLocaleString(undefined, { hour12: false }) : "");
export const shortId = (id) => id.slice(-8);

export function duration(milliseconds) {
  if (milliseconds === null) return "";
  if (milliseconds >= 1000) return `${Number((milliseconds / 1000).toFixed(1))} s`;
  return `${Number(milliseconds.toFixed(milliseconds < 10 ? 1 : 0))} ms`;
}

export function mebibytes(amount) {
  return amount >= 1024 ? `${Number((amount / 1024).toFixed(1))} GiB` : `${amount} MiB`;
}

export function table(headings, rows, ifEmpty) {
  if (rows.length === 0) return element("p", "faint", ifEmpty);
  const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell ?? "")));
  const body = element("tbody", "", ...rows.map((cells) => row("td", cells)));
  return element("table", "", element("thead", "", row("th", headings)), body);
}

// What has not changed is left alone, and keeps its focus and its selection.
export function show(id, ...children) {
  const place = byId(id);
  const fresh = place.cloneNode(false);
  fresh.append(...children);
  if (!fresh.isEqualNode(place)) place.replaceChildren(...fresh.childNodes);
}
