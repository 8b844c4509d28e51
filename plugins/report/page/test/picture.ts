// Makes the README's picture, from a real llama.cpp whose two slots are busy.

import { withPage } from "./browser";
import { keepBusy, llama, proxy } from "./servers";

const server = await llama();
const traced = await proxy(server.url, [
  `--set=plugins.attributes.config.copy={"tenant.id"="header:x-tenant"}`,
  "--set=plugins.cost.config.currency=USD",
  "--set=plugins.cost.config.prices.smollm2-135m-instruct={input=2.0,output=10.0}",
  "--output=report=busy.html",
]);
await keepBusy(traced.url, 8, 150).finally(() => Promise.all([traced.stop(), server.stop()]));
await withPage(
  "busy.html",
  async (page) => {
    const chart = await page.locator("section:has(.charts)").first().boundingBox();
    const clip = { x: 0, y: 0, width: 1100, height: (chart?.y ?? 0) + (chart?.height ?? 0) + 12 };
    await page.screenshot({ path: "../../../docs/report.png", clip, fullPage: true });
  },
  { viewport: { width: 1100, height: 800 }, deviceScaleFactor: 1.5 },
);
