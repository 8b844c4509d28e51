// The real command and a real llama.cpp, on loopback.

import assert from "node:assert/strict";
import { execFile, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { promisify } from "node:util";

export const MODEL = "smollm2-135m-instruct";
/** Far longer than anything takes. No test passes or fails by being fast. */
export const PATIENCE_MS = 300_000;

export const folder = mkdtempSync(join(tmpdir(), "report-"));
process.on("exit", () => rmSync(folder, { recursive: true }));

export function required(variable: string): string {
  const value = process.env[variable];
  assert(value, `${variable} is not set; run .ci/page`);
  return value;
}

/** Runs a command that ends by itself, and returns its stdout. */
export async function spanloom(...args: string[]): Promise<string> {
  const options = { cwd: folder, maxBuffer: 1 << 28 };
  return (await promisify(execFile)(required("SPANLOOM"), args, options)).stdout;
}

export interface Server {
  /** The first group of the pattern, once the log has it. */
  logged(pattern: RegExp): Promise<string>;
  stop(): Promise<void>;
}

function start(command: string, args: string[], env: Record<string, string> = {}): Server {
  const child = spawn(command, args, {
    cwd: folder,
    env: { ...process.env, ...env },
    stdio: ["ignore", "ignore", "pipe"],
  });
  process.on("exit", () => child.kill("SIGKILL"));
  const exit = once(child, "exit");
  let log = "";
  child.stderr.on("data", (data) => {
    log += data;
  });
  return {
    async logged(pattern) {
      const deadline = Date.now() + PATIENCE_MS;
      for (; !pattern.test(log); await sleep(20)) {
        assert(child.exitCode === null && Date.now() < deadline, `no ${pattern} in:\n${log}`);
      }
      return pattern.exec(log)?.[1] ?? "";
    },
    async stop() {
      child.kill();
      await exit;
    },
  };
}

/** It has two slots. */
export async function llama(): Promise<Server & { url: string }> {
  const flags = "--host 127.0.0.1 --port 0 --offline --no-ui -t 1 -c 4096 -np 2 --cache-ram 0";
  const args = ["-m", required("LLAMA_MODEL"), "--alias", MODEL, ...flags.split(" ")];
  const server = start(required("LLAMA_SERVER"), args);
  return { ...server, url: await server.logged(/server is listening on (http:\S+)\s/) };
}

export async function proxy(
  upstream: string,
  flags: string[],
  env: Record<string, string> = {},
): Promise<Server & { url: string }> {
  const args = ["proxy", "--listen=0", `--upstream=${upstream}`, ...flags];
  const server = start(required("SPANLOOM"), args, env);
  return { ...server, url: await server.logged(/listening on (http:\/\/[\d.:]+)\D/) };
}

/** Resolves when the first token has come. `ended` does so at the stream's end. */
export async function chat(
  url: string,
  tenant: string,
  prompt: string,
  tokens: number,
): Promise<{ ended: Promise<void> }> {
  const response = await fetch(`${url}/v1/chat/completions`, {
    method: "POST",
    headers: { "x-tenant": tenant },
    body: JSON.stringify({
      model: MODEL,
      messages: [{ role: "user", content: prompt }],
      max_tokens: tokens,
      ignore_eos: true,
      stream: true,
    }),
  });
  assert(response.ok && response.body, `status ${response.status}`);
  const reader = response.body.getReader();
  await reader.read();
  const drain = async (): Promise<void> => {
    while (!(await reader.read()).done);
  };
  return { ended: drain() };
}

/** Short requests of two tenants. In each round, a third fills both slots with long answers. */
export async function keepBusy(url: string, rounds: number, longTokens: number): Promise<void> {
  let asked = 0;
  const short = async (): Promise<void> => {
    asked += 1;
    const tenant = asked % 2 ? "support" : "search";
    await (await chat(url, tenant, `Name river number ${asked}.`, 4)).ended;
  };
  for (let round = 0; round < rounds; round++) {
    for (let quiet = 0; quiet < 6; quiet++) await short();
    const long = [await chat(url, "batch", "Write a story.", longTokens)];
    long.push(await chat(url, "batch", "Write a poem.", longTokens));
    await Promise.all([short(), short(), short(), ...long.map((one) => one.ended)]);
  }
}
