// Totals and quantiles, with each request weighed by how many it stands for.

import type { Request } from "./report";

export type Measure = "duration" | "firstToken" | "perToken";

export interface Totals {
  requests: number;
  errors: number;
  nans: number;
  inputTokens: number | undefined;
  outputTokens: number | undefined;
  /** By currency. Costs in different ones are never added. */
  costs: Map<string, number>;
  estimatedCosts: Map<string, number>;
}

export function totalsOf(requests: Request[]): Totals {
  const totals: Totals = {
    requests: 0,
    errors: 0,
    nans: 0,
    inputTokens: undefined,
    outputTokens: undefined,
    costs: new Map(),
    estimatedCosts: new Map(),
  };
  const addCost = (costs: Map<string, number>, request: Request, amount?: number): void => {
    const currency = request.currency ?? "";
    if (amount !== undefined) {
      costs.set(currency, (costs.get(currency) ?? 0) + amount * request.weight);
    }
  };
  for (const request of requests) {
    const { weight, inputTokens, outputTokens } = request;
    if (!request.isRepeat) {
      totals.requests += weight;
      if (request.error !== undefined) totals.errors += weight;
      if (request.trace.hasNan) totals.nans += weight;
    }
    if (inputTokens !== undefined) {
      totals.inputTokens = (totals.inputTokens ?? 0) + inputTokens * weight;
    }
    if (outputTokens !== undefined) {
      totals.outputTokens = (totals.outputTokens ?? 0) + outputTokens * weight;
    }
    addCost(totals.costs, request, request.cost);
    addCost(totals.estimatedCosts, request, request.estimatedCost);
  }
  return totals;
}

/** The requests that have a time by this measure, the quickest first. */
export function rankBy(requests: Request[], measure: Measure): Request[] {
  const has = (request: Request): boolean =>
    !request.isRepeat &&
    request[measure] !== undefined &&
    !(measure === "duration" && request.isUnfinished);
  return requests.filter(has).sort((a, b) => (a[measure] ?? 0) - (b[measure] ?? 0));
}

/** `ranked` is in the order of the measure. */
export function quantile(ranked: Request[], measure: Measure, share: number): number | undefined {
  let left = share * ranked.reduce((sum, request) => sum + request.weight, 0);
  return ranked.find((request) => {
    left -= request.weight;
    return left <= 1e-9;
  })?.[measure];
}

/** In the order of their first members. */
export function groupBy<T, K>(items: Iterable<T>, keyOf: (item: T) => K): Map<K, T[]> {
  const groups = new Map<K, T[]>();
  for (const item of items) {
    const key = keyOf(item);
    const group = groups.get(key);
    if (group) group.push(item);
    else groups.set(key, [item]);
  }
  return groups;
}

/** The keys whose values differ between requests come first. */
export function attributeKeys(requests: Request[]): string[] {
  const firstValues = new Map<string, string | undefined>();
  const varying = new Set<string>();
  for (const { keys, values } of new Set(requests.map((request) => request.attributes))) {
    keys.forEach((key, index) => {
      if (!firstValues.has(key)) firstValues.set(key, values[index]);
      else if (firstValues.get(key) !== values[index]) varying.add(key);
    });
  }
  return [...new Set([...[...varying].sort(), ...[...firstValues.keys()].sort()])];
}
