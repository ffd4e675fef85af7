// Gives a test one page of the Chromium on PATH.

const { execFileSync } = require("node:child_process");
const { chromium } = require("playwright-core");

async function withPage(use) {
  const executablePath = execFileSync("sh", ["-c", "command -v chromium"], { encoding: "utf8" }).trim();
  const browser = await chromium.launch({ executablePath, args: ["--no-proxy-server"] });
  try {
    const page = await browser.newPage({ viewport: { width: 1280, height: 900 } });
    page.setDefaultTimeout(90_000);
    await use(page);
  } finally {
    await browser.close();
  }
}

module.exports = { withPage };
