// Sorts requests by the length of their prompts, as an attribute and as a metric.
//
// Build it from this folder, and run it with the settings in spanloom.toml:
//
//     npm install --global @bytecodealliance/jco
//     jco componentize prompt-class.js --wit ../../../wit --world-name enricher --disable all -o prompt-class.wasm
//
// Without `--disable all` it would import wasi:http, which the sandbox does not have.

import { declareInstrument } from "spanloom:plugin/declarations@1.2.0";

const TOKENS = "llm.usage.input_tokens";

/** @type {bigint} */
let longFrom;
/** @type {number | undefined} Absent while metrics are off. */
let requests;

export const plugin = {
  /** @returns {{name: string, version: string, prefixes: string[]}} */
  describe() {
    return { name: "prompt-class", version: "0.1.0", prefixes: [TOKENS] };
  },

  /** @param {string} json */
  configure(json) {
    const { long_from = 8000 } = JSON.parse(json);
    if (!Number.isInteger(long_from)) {
      // What is thrown becomes the error of the WIT's `result`, so it is a string.
      throw "`long_from` must be a whole number of tokens";
    }
    longFrom = BigInt(long_from);
    requests = declareInstrument({
      name: "prompt.requests",
      unit: "{request}",
      description: "Requests, by the length of their prompts.",
      kind: { tag: "counter" },
      labels: ["prompt.class"],
      fixedLabels: [],
    });
  },
};

export const enrichment = {
  /**
   * @param {import("spanloom:plugin/host@1.2.0").Trace} trace
   * @param {import("spanloom:plugin/host@1.2.0").Edits} edits
   */
  enrich(trace, edits) {
    for (const span of trace.spansWith(TOKENS)) {
      const tokens = trace.get({ tag: "facts", val: span }, TOKENS);
      if (tokens?.tag !== "int") continue;
      const value = { tag: "text", val: tokens.val >= longFrom ? "long" : "short" };
      edits.set({ tag: "attributes", val: span }, [{ key: "prompt.class", value, sensitive: false }]);
      if (requests !== undefined) edits.measure(span, requests, 1);
    }
  },
};
