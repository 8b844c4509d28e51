// The report as a file, from `convert` and `demo`.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { readFileSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { before, test } from "node:test";
import { assertFits, figure, listHas, PHONE, sees, withPage } from "./browser";
import { folder, required, spanloom } from "./servers";
import { calls, duration, traceId, writeTraces } from "./traces";

const traffic = calls(2000);
const planted = traffic.filter((call) => call.model === "large" && call.tenant === "tenant-3");
let summary = "";

before(async () => {
  for (const call of planted) call.wait += 4;
  for (const call of traffic.filter(({ number }) => number % 100 === 8)) call.error = "overloaded";
  const price = "--set=plugins.cost.config.prices.large={input=1000.0,output=0.0}";
  const outputs = ["--output=report=planted.html", "--output=summary=-"];
  summary = await spanloom("convert", writeTraces("planted.jsonl", traffic), price, ...outputs);
  await spanloom("demo", "--output=report=demo.html");
});

test("the overview has the totals, and a planted cause that leads to its requests", async () => {
  await withPage("planted.html", async (page) => {
    assert.equal(await figure(page, "Requests"), "2,000");
    assert.equal(await figure(page, "Errors"), "20");
    const priced = traffic.filter((call) => call.model === "large");
    const cost = priced.reduce((sum, call) => sum + 100 + (call.number % 900), 0) / 1000;
    assert.equal(Number(await figure(page, "Cost")), cost);
    await sees(page, "Nothing stands out among 480 requests.");

    const sentences = await page.locator(".group a").allInnerTexts();
    assert.match(
      sentences[0] ?? "",
      new RegExp(`^In ${planted.length} of 1500 requests, the first`),
    );
    assert.match(sentences[1] ?? "", /^They spent the extra time waiting/);
    assert.equal(sentences.length, 3, "the load has no part in it");
    for (const sentence of sentences) assert(summary.includes(sentence), summary);

    await page.getByText("100% of them had tenant.id = tenant-3, against 0% of the rest.").click();
    await listHas(page, planted.length);
    await page.goBack();
    await page.getByRole("combobox").selectOption("tenant.id");
    await page.getByRole("link", { name: "tenant-3", exact: true }).click();
    await sees(page, "tenant.id = tenant-3 ×");
    const own = traffic.filter((call) => call.tenant === "tenant-3");
    assert.equal(await figure(page, "Requests"), `${own.length}`);
  });
});

test("the list filters and sorts, and each view survives a reload", async () => {
  await withPage("planted.html", async (page) => {
    await page.getByRole("link", { name: "Requests", exact: true }).click();
    await page.getByLabel("Outcome").selectOption("failed");
    await listHas(page, 20);
    await page.reload();
    await listHas(page, 20);
    await page.getByText("Clear all").click();
    await page.getByLabel("From").fill("2026-01-31T08:01:10");
    await page.getByLabel("Until").fill("2026-01-31T08:01:15");
    await listHas(page, 50);
    await page.getByLabel("Attribute").selectOption("k8s.pod.name");
    await page.getByLabel("Value").selectOption("pod-0");
    await listHas(page, 16);
    await page.getByText("Clear all").click();

    for (const [text, found] of [
      [traceId(7).toUpperCase(), 1],
      ["overloaded", 20],
      [`chatcmpl-${traceId(-8)}`, 1],
      ["no such text", 0],
      ["", 2000],
    ] as const) {
      await page.getByLabel("Search").fill(text);
      await listHas(page, found);
    }
    await page.getByRole("link", { name: "Latency" }).click();
    await page.locator("th[aria-sort=descending]", { hasText: "Latency" }).waitFor();
    await page.locator("a.open").first().click();
    const [slowest] = traffic.toSorted((a, b) => duration(b) - duration(a));
    await sees(page, traceId(slowest?.number ?? -1));
  });
});

test("the charts lead to their requests", async () => {
  await withPage("planted.html", async (page) => {
    const bar = page.locator(".histogram").first().getByRole("link").last();
    const inBar = Number((await bar.getAttribute("aria-label"))?.match(/: (\d+) request/)?.[1]);
    await bar.click();
    await listHas(page, inBar);
    await page.goBack();
    const chart = page.locator(".scatter").first();
    await chart.dragTo(chart, {
      sourcePosition: { x: 200, y: 50 },
      targetPosition: { x: 380, y: 50 },
    });
    await sees(page, /^until 2026-01-31 08:01/);
    const chosen = Number(await figure(page, "Requests"));
    assert(chosen > 400 && chosen < 600, `${chosen}`);
  });
});

test("the keyboard alone finds a trace, walks its spans and zooms", async () => {
  await withPage("demo.html", async (page) => {
    for (const key of ["Tab", "Tab", "Tab", "Enter"]) await page.keyboard.press(key);
    await page.getByLabel("Search").waitFor();
    await page.keyboard.press("/");
    await page.keyboard.type("denoising_step");
    await listHas(page, 1);
    await page.locator("a.open").press("Enter");
    const rows = page.locator(".waterfall a.row");
    await rows.first().press("ArrowDown");
    await rows.nth(1).and(page.locator("[aria-current]")).waitFor();
    const width = async (): Promise<number> =>
      (await rows.nth(1).locator(".bar").boundingBox())?.width ?? 0;
    const before = await width();
    await page.keyboard.press("f");
    await page.waitForURL(/zoom=/);
    await page.reload();
    assert((await width()) > Math.max(before, 600));
  });
});

test("a tensor model's first NaN and a diffusion's steps are shown", async () => {
  await withPage("demo.html", async (page) => {
    await page.locator(".tiles a.bad").last().click();
    await sees(page, "NaN or infinity ×");
    await page.locator("a.open").first().click();
    await page.locator(".verdict.bad", { hasText: "The first" }).getByRole("link").click();
    await page.locator(".details .bad").first().waitFor();
    await page.goto(`${page.url().split("#")[0]}#/requests?q=denoising_step`);
    await page.locator("a.open").click();
    const plot = page.getByRole("img", { name: "Time of each step" });
    await plot.locator(".target").nth(1).click();
    await page.locator(".details h3", { hasText: "denoising_step 1" }).waitFor();
  });
});

test("every view fits a phone, in the dark too", async () => {
  const use = { ...PHONE, colorScheme: "dark" as const };
  for (const file of ["demo.html", "planted.html"]) {
    await withPage(
      file,
      async (page) => {
        await sees(page, "Why were they slow?");
        await assertFits(page);
        const background = await page.evaluate(() => getComputedStyle(document.body).background);
        assert.match(background, /^rgb\(16, 19, 26\)/);
        await page.getByText("See the list").click();
        for (let row = 0; row < 8; row++) {
          await page.locator("a.open").nth(row).waitFor();
          await assertFits(page);
          await page.locator("a.open").nth(row).click();
          await page.locator(".details summary").last().click();
          await assertFits(page);
          await page.goBack();
        }
      },
      use,
    );
  }
});

test("a trace's text stays text, and the page can reach nothing", async () => {
  const text = `</script><!--<script>alert(1)</script><img src=x onerror=alert(2)>&amp;"'{{data}}`;
  const hostile = calls(60);
  const messages = JSON.stringify([
    { role: text, parts: [{ type: "text", content: text }, 7] },
    null,
  ]);
  for (const call of hostile) {
    call.model = text;
    call.tenant = call.number % 3 ? "__proto__" : text;
    call.wait += call.number % 3 ? 0 : 5;
    call.more = { [text]: text, "gen_ai.input.messages": messages, "gen_ai.output.messages": text };
  }
  await spanloom("convert", writeTraces("hostile.jsonl", hostile), "--output=report=hostile.html");
  await withPage("hostile.html", async (page) => {
    await page.getByText(`had tenant.id = ${text}`).click();
    await listHas(page, 20);
    await page.locator("a.open").first().click();
    assert.deepEqual(await page.locator(".message p").allInnerTexts(), [text, "7", "null", text]);
    assert.equal(await page.locator("img").count(), 0);
    const policy = await page.locator("meta[http-equiv]").getAttribute("content");
    assert.match(
      policy ?? "",
      /^default-src 'none'; connect-src 'none'; script-src 'sha256-[^ ]*;/,
    );
    for (const hash of ["#/request?trace=0", "#/requests?sort=x&page=-1&min.x=1&from=x", "#%"]) {
      await page.goto(page.url().split("#")[0] + hash);
      await page.locator("h1").waitFor();
    }
  });
});

test("a sample is weighed, and says so", async () => {
  const sample = calls(30);
  for (const call of sample) {
    call.more = { "spanloom.sampling.reason": "rate", "spanloom.sampling.weight": 100 };
  }
  await spanloom("convert", writeTraces("sample.jsonl", sample), "--output=report=sample.html");
  await withPage("sample.html", async (page) => {
    await sees(page, "This is a sample: the host traced 30 requests out of more.");
    assert.equal(await figure(page, "Requests"), "≈ 3,000");
  });
});

test("a finding on calls that are not streamed leads to just those requests", async () => {
  const whole = calls(300).filter((call) => call.model === "large");
  const slow = whole.filter((call) => call.tenant === "tenant-3");
  for (const call of whole) call.isStreamed = false;
  for (const call of slow) call.perToken *= 5;
  await spanloom("convert", writeTraces("whole.jsonl", whole), "--output=report=whole.html");
  await withPage("whole.html", async (page) => {
    await page.getByText(`In ${slow.length} of 225 requests, the response, for an answer`).click();
    await listHas(page, slow.length);
  });
});

test("large traces that failed are all in full, as far as 30 MB go", async () => {
  const failed = calls(150);
  for (const call of failed) {
    call.error = "overloaded";
    call.more = { note: traceId(call.number).repeat(4000) };
  }
  await spanloom("convert", writeTraces("large.jsonl", failed), "--output=report=large.html");
  await withPage("large.html", async (page) => {
    assert.equal(await figure(page, "Errors"), "150");
    assert.equal(await page.locator(".notice").count(), 0);
  });
});

test("a report without traces says so", async () => {
  const nothing = ["--set=outputs.report.only.errors=true", "--output=report=empty.html"];
  await spanloom("convert", writeTraces("few.jsonl", calls(1)), ...nothing);
  await withPage("empty.html", (page) => sees(page, "No traces yet"));
});

test("a report that an editor has saved with a byte-order mark and CRLF still opens", async () => {
  const saved = readFileSync(join(folder, "planted.html"), "utf8").replaceAll("\n", "\r\n");
  writeFileSync(join(folder, "saved.html"), `\ufeff${saved}`);
  await withPage("saved.html", async (page) => assert.equal(await figure(page, "Errors"), "20"));
});

test("100,000 requests fit in 30 MB, with each failed and slowest one in full", async () => {
  const many = calls(100_000);
  for (const call of many) {
    // Under a latency that only rises, each request is the slowest so far.
    call.wait += call.number / 1000;
    if (call.number % 20 === 7) call.error = "overloaded";
  }
  await spanloom("convert", writeTraces("many.jsonl", many), "--output=report=many.html");
  assert(statSync(join(folder, "many.html")).size <= 30e6);
  await withPage("many.html", async (page) => {
    assert.equal(await figure(page, "Requests"), "100,000");
    assert.equal(await figure(page, "Errors"), "5,000");
    assert.match(await page.locator(".notice").innerText(), /without their spans\.$/);
    const slowest = many.toSorted((a, b) => duration(b) - duration(a));
    for (const { number } of [slowest[0], slowest[99], many[99_987]].flatMap((one) => one ?? [])) {
      await page.goto(`${page.url().split("#")[0]}#/request?trace=${traceId(number)}`);
      await page.locator(".details h3", { hasText: traceId(number).slice(16) }).waitFor();
    }
  });
});

test("a notebook shows the report of a Python host in a frame", async () => {
  const program = `
import spanloom
with spanloom.Host(outputs={"usage": "usage.jsonl"}) as host:
    with host.request("generate", model="m") as span:
        span.llm_request("chat", model="m")
    open("notebook.html", "w").write("<!doctype html><meta charset=utf-8>" + host.report()._repr_html_())`;
  const env = { ...process.env, PYTHONPATH: required("SPANLOOM_PACKAGE") };
  execFileSync("python", ["-c", program], { cwd: folder, env });
  await withPage("notebook.html", async (page) => {
    const frame = page.frameLocator("iframe");
    await frame.getByText("See the list").click();
    await frame.getByRole("link", { name: "chat m" }).click();
    await frame.getByRole("button", { name: "Zoom in" }).click();
    await frame.getByRole("heading", { name: "At the same time" }).waitFor();
    assert(page.url().endsWith("notebook.html"));
  });
});

test("a conversation is one timeline, with each miss of the cache and its cause", async () => {
  const turns = calls(4);
  for (const turn of turns.slice(1)) turn.more = { "conversation.id": "c-1" };
  Object.assign(turns[2]?.more ?? {}, {
    "prompt_cache.miss_reason": "system_changed",
    "prompt_cache.changed": "/system/1",
    "prompt_cache.missed_tokens": 1500,
  });
  await spanloom("convert", writeTraces("turns.jsonl", turns), "--output=report=turns.html");
  await withPage("turns.html", async (page) => {
    await page.goto(`${page.url()}#/request?trace=${traceId(1)}`);
    await sees(page, /^3 requests · 306 tokens in/);
    const miss = "The prompt cache missed 1,500 tokens: the system prompt changed, at /system/1.";
    assert.deepEqual(await page.locator(".miss").allInnerTexts(), [miss]);
    await page.locator(".turns a.row").nth(1).click();
    await page.locator(".verdict", { hasText: miss }).waitFor();
  });
});
