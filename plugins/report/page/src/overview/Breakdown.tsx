// The totals for each model, or for each value of an attribute.

import type { JSX } from "preact";
import { useMemo } from "preact/hooks";
import { ATTRIBUTE } from "../data/filter";
import type { Request } from "../data/report";
import { attributeKeys, groupBy, quantile, totalsOf } from "../data/statistics";
import type { ViewProps } from "../FilterBar";
import { costs, count, duration, plural, shortCount } from "../format";
import { changed, go, Link } from "../route";
import type { Rankings } from "./Overview";

const MAX_ROWS = 50;
const HEADINGS = ["Requests", "Errors", "Latency p50", "p99", "First token p50", "p99"];

export function Breakdown(props: ViewProps & { rankings: Rankings }): JSX.Element {
  const { report, requests, query, rankings } = props;
  const keys = useMemo(() => attributeKeys(report.requests), [report]);
  const by = query.get("by") ?? "";
  const { rows, more } = useMemo(() => {
    const valueIn = (request: Request): string | undefined =>
      by ? request.attributes.get(by) : request.model;
    const durations = groupBy(rankings.duration, valueIn);
    const firstTokens = groupBy(rankings.firstToken, valueIn);
    const all = [...groupBy(requests, valueIn)]
      .map(([value, group]) => ({ value, totals: totalsOf(group) }))
      .sort((a, b) => b.totals.requests - a.totals.requests);
    const rows = all.slice(0, MAX_ROWS).map((row) => ({
      ...row,
      times: {
        p50: quantile(durations.get(row.value) ?? [], "duration", 0.5),
        p99: quantile(durations.get(row.value) ?? [], "duration", 0.99),
        firstP50: quantile(firstTokens.get(row.value) ?? [], "firstToken", 0.5),
        firstP99: quantile(firstTokens.get(row.value) ?? [], "firstToken", 0.99),
      },
    }));
    return { rows, more: all.length - rows.length };
  }, [requests, rankings, by]);

  return (
    <section>
      <h2>
        <label>
          By{" "}
          <select value={by} onChange={(event) => go(changed({ by: event.currentTarget.value }))}>
            <option value="">model</option>
            {keys.map((key) => (
              <option key={key}>{key}</option>
            ))}
          </select>
        </label>
      </h2>
      <div class="scrolling">
        <table class="breakdown">
          <thead>
            <tr>
              <th class="text">{by || "Model"}</th>
              {[...HEADINGS, "Tokens in", "Tokens out", "Cost"].map((heading) => (
                <th>{heading}</th>
              ))}
            </tr>
          </thead>
          <tbody>
            {rows.map(({ value, totals, times }) => (
              <tr key={value}>
                <th class="text" scope="row">
                  {value ? (
                    <Link to={changed({ [by ? ATTRIBUTE + by : "model"]: value })}>{value}</Link>
                  ) : (
                    <span class="dim">none</span>
                  )}
                </th>
                <td>{count(totals.requests)}</td>
                <td class={totals.errors > 0 ? "bad" : ""}>{count(totals.errors)}</td>
                {Object.entries(times).map(([name, seconds]) => (
                  <td key={name}>{duration(seconds)}</td>
                ))}
                <td>{shortCount(totals.inputTokens)}</td>
                <td>{shortCount(totals.outputTokens)}</td>
                <td>{costs(totals.costs)}</td>
              </tr>
            ))}
          </tbody>
        </table>
      </div>
      {more > 0 && <p class="dim">And {plural(more, "more value")}, with fewer requests.</p>}
    </section>
  );
}
