// How large a report of 100,000 requests is, and how long its views take.

import { statSync } from "node:fs";
import { join } from "node:path";
import type { Page } from "playwright-core";
import { listHas, withPage } from "./browser";
import { folder, spanloom } from "./servers";
import { calls, traceId, writeTraces } from "./traces";

const REQUESTS = 100_000;

const many = calls(REQUESTS);
for (const call of many.filter(({ number }) => number % 50 === 7)) call.error = "overloaded";
await spanloom("convert", writeTraces("many.jsonl", many), "--output=report=many.html");
console.log(`figure size ${(statSync(join(folder, "many.html")).size / 1e6).toFixed(1)} MB`);

async function time(name: string, page: Page, work: () => Promise<unknown>): Promise<void> {
  const began = performance.now();
  await work();
  await page.evaluate("new Promise((drawn) => requestAnimationFrame(() => setTimeout(drawn)))");
  console.log(`figure ${name} ${((performance.now() - began) / 1000).toFixed(2)} s`);
}

await withPage("many.html", async (page) => {
  await time("open", page, () => page.reload().then(() => page.locator("canvas").last().waitFor()));
  await time("list", page, () =>
    page
      .getByText("See the list")
      .click()
      .then(() => listHas(page, REQUESTS)),
  );
  await time("search", page, () =>
    page
      .getByLabel("Search")
      .fill(traceId(7))
      .then(() => listHas(page, 1)),
  );
  await time("request", page, () =>
    page
      .locator("a.open")
      .click()
      .then(() => page.locator(".waterfall").waitFor()),
  );
});
