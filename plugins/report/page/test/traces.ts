// Seeded traffic with planted causes, as the OTLP/JSON that another tracer would export.

import { createHash } from "node:crypto";
import { closeSync, openSync, writeSync } from "node:fs";
import { join } from "node:path";
import { folder } from "./servers";

export const START_MS = Date.UTC(2026, 0, 31, 8);

export interface Call {
  number: number;
  model: string;
  tenant: string;
  /** Seconds. */
  start: number;
  wait: number;
  perToken: number;
  outputTokens: number;
  isStreamed?: false;
  error?: string;
  more?: Record<string, string | number>;
}

export function traceId(number: number): string {
  return createHash("md5").update(`${number}`).digest("hex");
}

/** Ten a second, from eight tenants, with log-normal times. */
export function calls(count: number): Call[] {
  let state = 1;
  const uniform = (): number => {
    state = (state * 48271) % 0x7fffffff;
    return state / 0x7fffffff;
  };
  const around = (median: number, sigma: number): number =>
    median * Math.exp(sigma * Math.sqrt(-2 * Math.log(uniform())) * Math.cos(6.283 * uniform()));
  return Array.from({ length: count }, (_, number) => ({
    number,
    model: number % 4 === 0 ? "small" : "large",
    tenant: `tenant-${Math.floor(8 * uniform())}`,
    start: number / 10,
    wait: around(0.05, 0.4),
    perToken: around(0.02, 0.15),
    outputTokens: Math.ceil(around(100, 0.7)) + 1,
  }));
}

export function duration(call: Call): number {
  return call.wait + 0.1 + call.perToken * (call.outputTokens - 1);
}

export function writeTraces(name: string, all: Call[]): string {
  const file = openSync(join(folder, name), "w");
  for (const call of all) {
    const resource = { attributes: attributes({ "k8s.pod.name": `pod-${call.number % 3}` }) };
    const resourceSpans = [{ resource, scopeSpans: [{ spans: [span(call)] }] }];
    writeSync(file, `${JSON.stringify({ resourceSpans })}\n`);
  }
  closeSync(file);
  return name;
}

function span(call: Call): object {
  const nanos = (seconds: number): string =>
    `${BigInt(START_MS) * 1_000_000n + BigInt(Math.round(seconds * 1e9))}`;
  const id = traceId(call.number);
  const pace = {
    "gen_ai.response.time_to_first_chunk": call.wait + 0.1,
    "gen_ai.latency.time_in_model_prefill": 0.1,
    "gen_ai.latency.time_per_output_token": call.perToken,
  };
  const outcome = call.error
    ? { "error.type": call.error }
    : {
        "gen_ai.response.id": `chatcmpl-${traceId(-call.number - 1)}`,
        "gen_ai.response.model": call.model,
        "gen_ai.usage.input_tokens": 100 + (call.number % 900),
        "gen_ai.usage.output_tokens": call.outputTokens,
        ...(call.isStreamed === false ? {} : pace),
      };
  return {
    traceId: id,
    spanId: id.slice(16),
    name: `chat ${call.model}`,
    kind: 2,
    startTimeUnixNano: nanos(call.start),
    endTimeUnixNano: nanos(call.start + duration(call)),
    status: call.error ? { code: 2, message: call.error } : {},
    attributes: attributes({
      "gen_ai.operation.name": "chat",
      "gen_ai.provider.name": "vllm",
      "gen_ai.request.model": call.model,
      "url.path": "/v1/chat/completions",
      "tenant.id": call.tenant,
      ...outcome,
      ...call.more,
    }),
  };
}

function attributes(table: Record<string, string | number | undefined>): object[] {
  const kind = (value: unknown): string =>
    typeof value === "string"
      ? "stringValue"
      : Number.isInteger(value)
        ? "intValue"
        : "doubleValue";
  return Object.entries(table).map(([key, value]) => ({ key, value: { [kind(value)]: value } }));
}
