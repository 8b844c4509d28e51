// The totals, the findings, the charts and the table by attribute.

import type { JSX } from "preact";
import { useMemo } from "preact/hooks";
import { Histogram } from "../charts/Histogram";
import { MIN_FOR_LINES, Scatter } from "../charts/Scatter";
import { counted, type Report, type Request } from "../data/report";
import { type Measure, quantile, rankBy, totalsOf } from "../data/statistics";
import { FilterChips, type ViewProps } from "../FilterBar";
import { costs, count, duration, percent, plural, shortCount } from "../format";
import { href, Link } from "../route";
import { Tile } from "../Tile";
import { Breakdown } from "./Breakdown";
import { Findings } from "./Findings";

export type Rankings = Record<"duration" | "firstToken", Request[]>;

const CHARTS = [
  ["firstToken", "Time to first token"],
  ["duration", "Latency"],
] as const;

export function Overview(given: ViewProps): JSX.Element {
  const { report, filters, query } = given;
  const requests = useMemo(() => counted(given.requests), [given.requests]);
  const props = { ...given, requests };
  const rankings = useMemo(
    () => ({ duration: rankBy(requests, "duration"), firstToken: rankBy(requests, "firstToken") }),
    [requests],
  );
  return (
    <>
      <h1 class="unseen">Overview</h1>
      <FilterChips filters={filters} />
      <Coverage report={report} />
      <Figures {...props} rankings={rankings} />
      <Findings {...props} />
      {CHARTS.filter(([measure]) => rankings[measure].length > 0).map(([measure, label]) => (
        <section key={measure}>
          <h2>
            {label}
            <small>
              {rankings[measure].length >= MIN_FOR_LINES && "The lines are p50 and p99. "}
              Red points failed or made a NaN. Click one to open it, or drag to choose a period.
            </small>
          </h2>
          <div class="charts">
            <Scatter {...{ measure, label }} ranked={rankings[measure]} origin={report.origin} />
            <Histogram {...{ measure, label, query }} ranked={rankings[measure]} />
          </div>
        </section>
      ))}
      <Breakdown {...props} rankings={rankings} />
    </>
  );
}

function Figures(props: ViewProps & { rankings: Rankings }): JSX.Element {
  const { report, requests, query, rankings } = props;
  const totals = useMemo(() => totalsOf(requests), [requests]);
  const about = report.isSample || report.leftOut.requests > 0 ? "≈ " : "";
  const listOf = (outcome: string, text: string): JSX.Element => (
    <Link to={href("requests", { outcome }, query)} class="bad">
      {text}
    </Link>
  );
  const times = (label: string, measure: Measure, ranked: Request[]): JSX.Element | false =>
    ranked.length > 0 && (
      <Tile label={`${label}, p50`} note={`p99 ${duration(quantile(ranked, measure, 0.99))}`}>
        {duration(quantile(ranked, measure, 0.5))}
      </Tile>
    );
  const hasCost = totals.costs.size > 0;
  return (
    <dl class="tiles">
      <Tile label="Requests" note={<Link to={href("requests", {}, query)}>See the list</Link>}>
        {about + count(totals.requests)}
      </Tile>
      <Tile label="Errors" note={totals.errors > 0 && percent(totals.errors / totals.requests)}>
        {totals.errors > 0 ? listOf("failed", about + count(totals.errors)) : "0"}
      </Tile>
      {totals.nans > 0 && (
        <Tile label="NaN or infinity">{listOf("nan", about + count(totals.nans))}</Tile>
      )}
      {times("Latency", "duration", rankings.duration)}
      {times("First token", "firstToken", rankings.firstToken)}
      {(totals.inputTokens ?? totals.outputTokens) !== undefined && (
        <Tile label="Tokens in" note={`${about}${shortCount(totals.outputTokens)} out`}>
          {about + shortCount(totals.inputTokens)}
        </Tile>
      )}
      <Tile
        label="Cost"
        note={
          totals.estimatedCosts.size > 0
            ? `${hasCost ? "and " : ""}${costs(totals.estimatedCosts)} estimated`
            : !hasCost && "No price is known"
        }
      >
        {(hasCost ? about : "") + costs(totals.costs)}
      </Tile>
    </dl>
  );
}

/** Says what the page lacks. */
export function Coverage({ report }: { report: Report }): JSX.Element | null {
  const { requests, isSample, hasUnknownWeights, leftOut } = report;
  const [here, asRows] = useMemo(() => {
    const rows = counted(requests).filter((request) => !request.isRepeat);
    return [rows.length, rows.filter((request) => !request.part.spans)] as const;
  }, [requests]);
  const bad = asRows.filter((request) => request.error !== undefined || request.trace.hasNan);
  const sentences = [
    report.forgotten > 0 &&
      `These are the most recent traces. The host no longer keeps ${plural(report.forgotten, "other")}.`,
    isSample && `This is a sample: the host traced ${plural(here, "request")} out of more.`,
    leftOut.requests > 0 &&
      `The file reached its size limit, so it left out at least ${plural(leftOut.requests, "request")} and has a sample of those.`,
    (isSample || leftOut.requests > 0) &&
      "Totals and charts weigh each request by how many it stands for.",
    hasUnknownWeights && "Some do not say how many, and count as one.",
    asRows.length > 0 &&
      `To stay small, the file has ${count(asRows.length)} of its ${plural(here, "request")} without their spans.`,
    bad.length > 0 && `${count(bad.length)} of those failed or made a NaN.`,
    leftOut.models,
  ].filter(Boolean);
  return sentences.length > 0 ? <p class="notice">{sentences.join(" ")}</p> : null;
}
