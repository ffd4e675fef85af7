// Shows one task, with its output as it comes.

import { Problem, follow, get } from "./api.js";
import { byId, clock, code, destination, duration, element, mebibytes, plain, show, state, table, words }
  from "./elements.js";

// A task may print gigabytes, so only the end is fetched and kept.
const KEPT_BYTES = 100_000;
const PAUSE_MS = 1000;

let watching = new AbortController();

export function closeDetail() {
  watching.abort();
  byId("detail").close();
  for (const id of ["facts", "output", "egress"]) show(id);
}

export async function openDetail(id) {
  closeDetail();
  const { signal } = (watching = new AbortController());
  byId("detail-title").textContent = `Task ${id}`;
  byId("detail").showModal();
  const place = { attempt: 0 };
  while (!signal.aborted) {
    try {
      if (await watchOnce(id, place, signal)) return;
    } catch (error) {
      // A task that is gone stays gone. A server that restarts comes back.
      if (error instanceof Problem && [401, 404].includes(error.status)) return append("bad", error.message);
      await new Promise((resolve) => setTimeout(resolve, PAUSE_MS));
    }
  }
}

// Returns whether the task is done. `place` is how far its output has been shown.
async function watchOnce(id, place, signal) {
  let task = await get(`/v1/tasks/${id}`, signal);
  describe(task);
  if (task.attempt !== place.attempt) {
    show("output");
    Object.assign(place, { attempt: task.attempt, stdout: begin(task.stdout), stderr: begin(task.stderr) });
  }
  // If one stream breaks, the other must not run on beside the next try.
  const round = new AbortController();
  const either = AbortSignal.any([signal, round.signal]);
  const copying = Promise.all(["stdout", "stderr"].map((channel) => copy(task, channel, place[channel], either)));
  const describing = async () => {
    while (!task.done) describe((task = await get(`/v1/tasks/${id}?wait=2`, either)));
  };
  await Promise.all([copying, describing()]).finally(() => round.abort());
  return task.attempt === place.attempt;
}

const begin = ({ size_bytes }) => ({ offset: Math.max(0, size_bytes - KEPT_BYTES), decoder: new TextDecoder() });

function copy({ id, attempt }, channel, stream, signal) {
  return follow(`/v1/tasks/${id}/${channel}?follow=true&attempt=${attempt}&offset=${stream.offset}`, signal, (bytes) => {
    stream.offset += bytes.length;
    append(channel === "stderr" ? "bad" : "", stream.decoder.decode(bytes.slice(-KEPT_BYTES), { stream: true }));
  });
}

function append(tone, text) {
  const output = byId("output");
  const isAtEnd = output.scrollTop + output.clientHeight >= output.scrollHeight - 4;
  // eslint-disable-next-line no-control-regex -- A terminal's colours would show as noise.
  output.append(element("span", tone, plain(text).replace(/\u001b\[[0-9;?]*[A-Za-z]/g, "")));
  let surplus = output.textContent.length - 2 * KEPT_BYTES;
  while (output.childNodes.length > 1 && (surplus > 0 || output.childNodes.length > 2000)) {
    surplus -= output.removeChild(output.firstChild).textContent.length;
  }
  if (isAtEnd) output.scrollTop = output.scrollHeight;
}

function describe(task) {
  const { isolation, resources, timings, egress } = task;
  const ending = task.error?.message ?? (task.exit_code === null ? null : `exit code ${task.exit_code}`);
  const phases = [["queued", timings.queued_ms], ["start", timings.start_ms], ["run", timings.run_ms]];
  const facts = {
    State: element("span", "", state(task.state), ending && `, ${plain(ending)}`),
    Command: code(task.command.join(" ")),
    Owner: `${task.tenant}/${task.owner}`,
    Isolation: `${isolation.tier} tier on ${isolation.runtime} ${task.versions?.runtime ?? ""}, as ${isolation.user}`,
    Image: code(`${task.image} ${isolation.image_digest}`),
    Size: `${resources.cpus} CPU, ${mebibytes(resources.memory_mib)} memory, ${mebibytes(resources.disk_mib)} disk`,
    Created: clock(task.created_at),
    Timings: phases.filter(([, time]) => time !== null).map(([name, time]) => `${name} ${duration(time)}`).join(", "),
  };
  show("facts", ...Object.entries(facts).flatMap(([name, fact]) => [element("dt", "", name), element("dd", "", fact)]));
  const rows = [
    ...egress.denied.map((row) => [destination(row), element("span", "bad", `denied: ${words(row.reason)}`), row.count]),
    ...egress.allowed.map((row) => [destination(row), element("span", "good", "allowed"), row.count]),
  ];
  const nothing = task.done ? "It tried to reach nothing." : "The record comes when the task ends.";
  show("egress", table(["Destination", "Decision", "Count"], rows, nothing));
}
