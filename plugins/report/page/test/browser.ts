// Debian's Chromium, with nothing in the background.

import assert from "node:assert/strict";
import { join } from "node:path";
import { pathToFileURL } from "node:url";
import { type BrowserContextOptions, chromium, type Page } from "playwright-core";
import { folder, PATIENCE_MS, required } from "./servers";

export const PHONE = { viewport: { width: 375, height: 740 } };

/** Gives `use` the page at a file's name or a URL. It fails on any error, and on any other address. */
export async function withPage(
  address: string,
  use: (page: Page) => Promise<void>,
  options: BrowserContextOptions = {},
): Promise<void> {
  const browser = await chromium.launch({
    executablePath: required("CHROMIUM"),
    args: ["--disable-background-networking", "--disable-component-update", "--disable-quic"],
  });
  try {
    const page = await browser.newPage({ viewport: { width: 1280, height: 800 }, ...options });
    page.setDefaultTimeout(PATIENCE_MS / 5);
    const url = address.startsWith("http") ? address : pathToFileURL(join(folder, address)).href;
    const faults: string[] = [];
    page.on("pageerror", (error) => faults.push(error.stack ?? error.message));
    page.on("console", (message) => message.type() === "error" && faults.push(message.text()));
    page.on("dialog", (dialog) => faults.push(`a dialog: ${dialog.message()}`));
    page.on("request", (request) => request.url().startsWith(url) || faults.push(request.url()));
    await page.goto(url);
    await use(page).catch((error) => assert.fail([error.stack, ...faults].join("\n")));
    assert.deepEqual(faults, []);
  } finally {
    await browser.close();
  }
}

export async function sees(page: Page, text: string | RegExp): Promise<void> {
  await page.getByText(text).first().waitFor();
}

export async function listHas(page: Page, requests: number): Promise<void> {
  const name = new RegExp(`^${requests.toLocaleString("en-US")} requests?$`);
  await page.getByRole("heading", { name }).waitFor();
}

/** The figure of the tile with this label. */
export function figure(page: Page, label: string): Promise<string> {
  return page.locator(`.tiles dt:text-is("${label}") + dd`).innerText();
}

export async function assertFits(page: Page): Promise<void> {
  const { scrollWidth, clientWidth } = await page.evaluate(() => {
    const { scrollWidth, clientWidth } = document.documentElement;
    return { scrollWidth, clientWidth };
  });
  assert(scrollWidth <= clientWidth, `${page.url()} is ${scrollWidth} pixels wide`);
}
