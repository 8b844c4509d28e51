// The report of a real llama.cpp behind the proxy: as a file, and live.

import assert from "node:assert/strict";
import { readFileSync, renameSync, truncateSync } from "node:fs";
import { join } from "node:path";
import { after, test } from "node:test";
import { figure, listHas, sees, withPage } from "./browser";
import { chat, folder, keepBusy, llama, proxy } from "./servers";

const TENANTS = `--set=plugins.attributes.config.copy={"tenant.id"="header:x-tenant"}`;
const PROMPT = "Say <b>canary</b>.";
const server = await llama();
after(() => server.stop());

test("a request that waited for a busy llama.cpp shows whom it waited for", async (context) => {
  const traced = await proxy(server.url, [TENANTS, "--output=report=busy.html"]);
  context.after(() => traced.stop());
  await keepBusy(traced.url, 3, 120);
  // The file is whole, and has its findings, without any ending.
  await withPage("busy.html", async (page) => {
    await sees(page, /^They spent the extra time waiting for the engine to begin/);
    await sees(page, /began with 2 or more others in flight/);
    await sees(
      page,
      /^They waited behind other requests: those of tenant.id = batch \(\d\d+%\)\.$/,
    );
    await page.locator(".lead").first().click();
    await page.locator("a.open").first().click();
    const verdict = await page.locator(".verdict").innerText();
    assert.match(verdict, /^It waited .* before the engine began.*2 of tenant.id = batch/);
    assert.equal(await page.locator(".concurrent a", { hasText: "batch" }).count(), 2);
    assert.equal(await page.locator(".counterpart tr:has(.longer) th").innerText(), "wait");
  });
});

test("only an output with content has the conversation, also after a rotation", async (context) => {
  const outputs = ["--output=report=private.html", "--output=report=shared.html"];
  const settings = ["--set=record.content=true", "--set=outputs.report-2.content=false"];
  const traced = await proxy(server.url, [...outputs, ...settings, "--admin=0"]);
  context.after(() => traced.stop());
  const live = await traced.logged(/recent traces at (\S+)\n/);
  const ask = async (times: number): Promise<void> => {
    for (let time = 0; time < times; time++) await (await chat(traced.url, "", PROMPT, 2)).ended;
  };
  await ask(3);
  await withPage(live, async (page) => {
    await page.locator('.figure:text-is("3")').waitFor();
    assert(!(await (await page.request.get(live)).text()).includes("canary"));
  });
  truncateSync(join(folder, "private.html"));
  await ask(2);
  await traced.stop();

  renameSync(join(folder, "private.html"), join(folder, "moved.html"));
  await withPage("moved.html", async (page) => {
    await page.getByText("See the list").click();
    await listHas(page, 2);
    await page.locator("a.open").first().click();
    assert.equal(await page.locator(".message p").first().innerText(), PROMPT);
    assert.equal(await page.locator(".message.response").count(), 1);
  });
  assert(!readFileSync(join(folder, "shared.html"), "utf8").includes("canary"));
});

test("the live page keeps itself up to date, also behind the admin token", async (context) => {
  const flags = ["--admin=0", "--set=admin.token_env=TOKEN", TENANTS];
  const traced = await proxy(server.url, flags, { TOKEN: "dummy" });
  context.after(() => traced.stop());
  const httpCredentials = { username: "", password: "dummy" };
  await withPage(
    await traced.logged(/recent traces at (\S+)\n/),
    async (page) => {
      await sees(page, "No traces yet");
      await (await chat(traced.url, "first", PROMPT, 2)).ended;
      assert.equal(await figure(page, "Requests"), "1");
      await page.getByText("See the list").click();
      await (await chat(traced.url, "second", PROMPT, 2)).ended;
      await listHas(page, 2);
      await page.getByRole("button", { name: "Live" }).click();
      await sees(page, "Paused");
    },
    { httpCredentials },
  );
});
