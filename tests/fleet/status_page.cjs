// Looks at a fleet's nodes as a monitor would. Usage: node status_page.cjs URL SCREENSHOT_FOLDER

const { withPage } = require("../operating/browser.cjs");

const [url, screenshots] = process.argv.slice(2);

withPage(async (page) => {
  await page.goto(`${url}/ui`);
  await page.fill("#key", process.env.MONITOR_KEY);
  await page.keyboard.press("Enter");
  for (const text of [/cold \(serves this page\)up.*untrusted on gvisor/, /warmdrained/]) {
    await page.locator("#nodes tr", { hasText: text }).waitFor();
  }
  await page.screenshot({ path: `${screenshots}/fleet.png`, fullPage: true });
});
