// Shows the tasks and the sandboxes that the key can see, and what they were denied.

import { clock, code, destination, duration, element, shortId, show, state, table, words } from "./elements.js";

const MOST_DENIALS = 50;

function opener({ id }) {
  const button = element("button", "link", shortId(id));
  button.dataset.task = id;
  return button;
}

const deniedCount = ({ egress }) => egress.denied.reduce((sum, { count }) => sum + count, 0);
const denied = (one) => (deniedCount(one) > 0 ? element("span", "bad", String(deniedCount(one))) : "");
const owner = (one) => `${one.tenant}/${one.owner}`;

export function showWork(tasks, sandboxes) {
  const taskRow = (task) => [
    opener(task), state(task.state), code(task.command.join(" ")), owner(task), task.isolation.runtime,
    task.isolation.start, clock(task.created_at), duration(task.timings.run_ms), denied(task),
  ];
  const headings = ["Task", "State", "Command", "Owner", "Runtime", "Start", "Created", "Ran for", "Denied"];
  show("tasks", table(headings, tasks.map(taskRow), "There is no task yet."));

  const sandboxRow = (sandbox) => [
    code(shortId(sandbox.id)), state(sandbox.state), code(sandbox.image), owner(sandbox), sandbox.isolation.runtime,
    clock(sandbox.created_at), clock(sandbox.expires_at), denied(sandbox),
  ];
  const columns = ["Sandbox", "State", "Image", "Owner", "Runtime", "Created", "Expires", "Denied"];
  show("sandboxes", table(columns, sandboxes.map(sandboxRow), "None is running or paused."));

  const rowsOf = (name) => (one) =>
    one.egress.denied.slice(0, MOST_DENIALS).map((row) => [destination(row), words(row.reason), row.count, name(one)]);
  const rows = [...sandboxes.flatMap(rowsOf(({ id }) => code(shortId(id)))), ...tasks.flatMap(rowsOf(opener))];
  const nothing = "Nothing, in the tasks and sandboxes below.";
  show("denials", table(["Destination", "Reason", "Count", "In"], rows.slice(0, MOST_DENIALS), nothing));
}
