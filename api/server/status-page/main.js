// Asks for a key, and keeps the page current while it is looked at.

import { Problem, forgetKey, get, hasKey, keepKey } from "./api.js";
import { closeDetail, openDetail } from "./detail.js";
import { byId, element, show } from "./elements.js";
import { showHost } from "./host.js";
import { showNodes } from "./nodes.js";
import { showPlot } from "./plot.js";
import { showWork } from "./work.js";

const REFRESH_MS = 2000;

// Of the present key. What an earlier one asked for must not be shown.
let visit = new AbortController();

function notify(text) {
  byId("notice").hidden = !text;
  byId("notice").textContent = text ?? "";
}

function showSignedIn(isSignedIn) {
  byId("sign-in").hidden = isSignedIn;
  byId("sign-out").hidden = document.querySelector("main").hidden = !isSignedIn;
}

function signOut(why) {
  visit.abort();
  forgetKey();
  closeDetail();
  for (const id of ["version", "readiness", "tiles", "nodes", "tiers", "pools", "plot", "denials", "tasks", "sandboxes"]) show(id);
  showSignedIn(false);
  notify(why);
  byId("key").focus();
}

// Returns whether the key may see work. A monitor's may not, and each refusal would be audited.
async function refreshWork(signal) {
  try {
    const paths = ["/v1/tasks?limit=100", "/v1/sandboxes?state=queued,running,paused&limit=50"];
    const [tasks, sandboxes] = await Promise.all(paths.map((path) => get(path, signal)));
    showWork(tasks.items, sandboxes.items);
    showPlot(tasks.items);
    return true;
  } catch (error) {
    if (error.code === "role_too_low") return false;
    throw error;
  }
}

async function keepCurrent() {
  visit.abort();
  const { signal } = (visit = new AbortController());
  let seesWork = true;
  while (!signal.aborted) {
    try {
      if (!document.hidden) {
        const status = await get("/v1/status", signal);
        seesWork &&= await refreshWork(signal);
        document.querySelectorAll(".work").forEach((section) => (section.hidden = !seesWork));
        showHost(status);
        await showNodes(status.host?.node, signal);
        showSignedIn(true);
        notify(status.host?.reload_error && `The last reload was refused: ${status.host.reload_error}`);
      }
    } catch (error) {
      if (signal.aborted) return;
      if (error.status === 401) return signOut("This key is unknown, expired or revoked.");
      show("readiness", element("span", "bad", "▲ Out of date"));
      notify(error instanceof Problem ? error.message : "The server does not answer. Trying again…");
    }
    await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
  }
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  byId("key").value = "";
  if (!/^[!-~]+$/.test(key)) return notify("A key has only letters, digits and underscores.");
  keepKey(key);
  keepCurrent();
});
byId("sign-out").addEventListener("click", () => signOut());
byId("close").addEventListener("click", closeDetail);
byId("detail").addEventListener("cancel", closeDetail);
document.querySelector("main").addEventListener("click", ({ target }) => {
  if (target.dataset.task) openDetail(target.dataset.task);
});

if (hasKey()) keepCurrent();
else signOut();
