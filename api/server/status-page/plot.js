// Plots how long each task waited for its command to start. The scale is logarithmic.

import { duration, element, show } from "./elements.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [600, 220, 52, 588, 10, 196];

// Each way of starting has a shape as well as a colour.
const STARTS = [
  { name: "pool", tone: "good", sign: "●", outline: "m-3.5,0 a3.5,3.5 0 1 0 7,0 a3.5,3.5 0 1 0 -7,0" },
  { name: "snapshot", tone: "busy", sign: "■", outline: "m-3,-3 h6 v6 h-6 z" },
  { name: "cold", tone: "weak", sign: "▲", outline: "m0,-4 l4,7 h-8 z" },
];

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

export function showPlot(tasks) {
  const points = tasks
    .filter(({ timings }) => timings.start_ms !== null)
    .map(({ created_at, timings, isolation }) => ({
      time: Date.parse(created_at),
      wait: Math.max(0.1, timings.queued_ms + timings.start_ms),
      start: STARTS.find(({ name }) => name === isolation.start) ?? STARTS.at(-1),
    }));
  if (points.length === 0) return show("plot", element("p", "faint", "No task has started yet."));
  show("plot", chart(points), element("p", "", ...STARTS.flatMap((start) => legend(start, points))));
}

function chart(points) {
  const [times, powers] = [points.map(({ time }) => time), points.map(({ wait }) => Math.log10(wait))];
  const [first, last] = [Math.min(...times), Math.max(...times)];
  const [low, high] = [Math.floor(Math.min(...powers)), Math.floor(Math.max(...powers)) + 1];
  const x = (time) => LEFT + 8 + (RIGHT - LEFT - 16) * (last > first ? (time - first) / (last - first) : 0.5);
  const y = (power) => BOTTOM - ((BOTTOM - TOP) * (power - low)) / (high - low);

  const label = `The wait of each of the latest ${points.length} tasks`;
  const svg = shape("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": label });
  for (let power = low; power <= high; power++) {
    svg.append(
      shape("line", { x1: LEFT, x2: RIGHT, y1: y(power), y2: y(power) }),
      shape("text", { x: LEFT - 6, y: y(power) + 4, "text-anchor": "end" }, duration(10 ** power)),
    );
  }
  for (const [time, at, anchor] of [[first, LEFT, "start"], [last, RIGHT, "end"]]) {
    const text = new Date(time).toLocaleTimeString(undefined, { hour12: false });
    svg.append(shape("text", { x: at, y: HEIGHT - 8, "text-anchor": anchor }, text));
  }
  for (const { time, wait, start } of points) {
    const d = `M${x(time)},${y(Math.log10(wait))} ${start.outline}`;
    svg.append(shape("path", { d, class: start.tone }, shape("title", {}, `${duration(wait)}, ${start.name}`)));
  }
  return svg;
}

function legend(start, points) {
  const waits = points.filter((point) => point.start === start).map(({ wait }) => wait);
  if (waits.length === 0) return [];
  const median = waits.sort((one, other) => one - other)[waits.length >> 1];
  const text = ` ${start.name}: ${waits.length}, median ${duration(median)}`;
  return [element("span", "", element("span", start.tone, start.sign), text)];
}
