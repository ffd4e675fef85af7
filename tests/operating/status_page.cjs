// Uses the status page as an operator would. Usage: node status_page.cjs URL SCREENSHOT_FOLDER

const assert = require("node:assert/strict");
const { withPage } = require("./browser.cjs");

const [url, screenshots] = process.argv.slice(2);
const { USER_KEY, OPERATOR_KEY, MONITOR_KEY, STRANGER_KEY } = process.env;
const MARKUP = "<img src=x onerror=document.title='taken'>";

async function call(path, body, key = USER_KEY, method = "POST") {
  const text = typeof body === "object" ? JSON.stringify(body) : body;
  const response = await fetch(url + path, { method, headers: { authorization: `Bearer ${key}` }, body: text });
  assert.ok(response.ok, path);
  return response.json();
}

async function giveItWork() {
  const run = (command, more) => call("/v1/tasks?wait=200", { command, ...more });
  for (let number = 0; number < 6; number++) await run(`python3 -c 'print(${number} * 7)'`);
  await run("uname -a", { resources: { memory_mib: 1024 } });
  await call("/v1/sandboxes?wait=200", {});
  return run("curl -s ok.test; curl -sS bad.test", { egress: { allow: ["ok.test"] } });
}

async function useThePage(page) {
  const [faults, requested] = [[], []];
  page.on("pageerror", (error) => faults.push(error.message));
  page.on("console", (message) => /Security Policy|Trusted/.test(message.text()) && faults.push(message.text()));
  page.on("request", (request) => requested.push(request.url()));
  const sees = (selector, text) => page.locator(selector, { hasText: text }).first().waitFor();
  const shoot = (name) => page.screenshot({ path: `${screenshots}/${name}.png`, fullPage: name !== "task" });
  const signIn = async (key) => {
    await page.fill("#key", key);
    await page.keyboard.press("Enter");
  };

  const denied = await giveItWork();
  const script = `echo "${MARKUP}"; echo warning >&2; cat; echo the end`;
  const live = await call("/v1/tasks", { command: script, stdin_open: true });

  await page.goto(`${url}/ui`);
  await signIn("ember_wrong");
  await sees("#notice", "unknown, expired or revoked");
  await shoot("sign-in");
  await signIn(OPERATOR_KEY);
  await sees("#tiers tr", /untrusted.*gVisor \d{8}.*weaker than a microVM/);
  await sees("#tiers tr", /^trusteddisabled/);
  await sees("#pools tr", /base.*small.*1 of 1.*full/);
  await sees("#tiles", /Running2.*Memory reserved1 GiB of/);
  await sees("#denials tr", /bad\.test.*beyond ceiling/);
  await sees("#sandboxes tr", /running.*acme\/ci/);
  await sees("#plot p", /pool: \d, median/);
  await page.waitForFunction(() => globalThis.document.querySelectorAll("#plot path").length === 9);
  await shoot("overview");

  await page.click(`#tasks [data-task="${live.id}"]`);
  await sees("#output", MARKUP);
  await sees("#output .bad", "warning");
  await call(`/v1/tasks/${live.id}/stdin`, "typed while it runs\n");
  await sees("#output", "typed while it runs");
  await sees("#facts", "running");
  await shoot("task");
  await call(`/v1/tasks/${live.id}/stdin?close=true`, "");
  await sees("#facts", "succeeded, exit code 0");
  await sees("#output", "the end");
  assert.equal((await page.textContent("#output")).split(MARKUP).length, 2);
  await page.keyboard.press("Escape");
  await page.click(`#denials [data-task="${denied.id}"]`);
  await sees("#egress", /bad\.test.*denied.*ok\.test:80.*allowed/);
  await page.click("#close");
  await page.emulateMedia({ colorScheme: "dark" });
  await page.setViewportSize({ width: 420, height: 800 });
  assert.ok(await page.evaluate(() => globalThis.document.documentElement.scrollWidth <= 420));
  await shoot("narrow-and-dark");

  await page.click("#sign-out");
  await signIn(MONITOR_KEY);
  await sees("#tiles", "CPUs reserved");
  assert.equal(await page.isVisible("#tasks"), false);
  await page.click("#sign-out");
  await signIn(STRANGER_KEY);
  await sees("#tasks", "no task yet");
  await page.reload();
  await sees("#tasks", "no task yet");
  assert.doesNotMatch(await page.textContent("body"), /acme|bad\.test|reserved/);
  const { items } = await call("/v1/keys?tenant=other", undefined, OPERATOR_KEY, "GET");
  await call(`/v1/keys/${items[0].id}`, undefined, OPERATOR_KEY, "DELETE");
  await sees("#notice", "revoked");

  assert.deepEqual([faults, await page.title()], [[], "Embercell"]);
  assert.deepEqual(requested.filter((address) => !address.startsWith(`${url}/`) || address.includes("ember_")), []);
  // The policy itself would stop a mistake in the page's code.
  await assert.rejects(page.evaluate((markup) => (globalThis.document.body.innerHTML = markup), MARKUP), /TrustedHTML/);
}

withPage(useThePage);
