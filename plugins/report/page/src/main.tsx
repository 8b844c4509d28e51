// The page's frame: its header, and the view that the URL names.

import { type JSX, render } from "preact";
import { useEffect, useMemo, useRef, useState } from "preact/hooks";
import { applyFilters, filtersOf } from "./data/filter";
import { type Report, readReport } from "./data/report";
import { dateTime } from "./format";
import { RequestList } from "./list/RequestList";
import { isLive, useUpdates } from "./live";
import { Overview } from "./overview/Overview";
import { RequestView } from "./request/RequestView";
import { href, Link, type Route, useRoute } from "./route";

const TITLES = { overview: "Overview", requests: "Requests", request: "Request" };

function App({ first }: { first: Report }): JSX.Element {
  const route = useRoute();
  const [isPaused, setPaused] = useState(false);
  // A request that is being read must not drop out of the host's ring meanwhile.
  const isUpdating = isLive() && !isPaused && route.view !== "request";
  const { report, isReachable } = useUpdates(first, isUpdating);
  const main = useRef<HTMLElement>(null);
  const place = `${route.view} ${route.query.get("trace")} ${route.query.get("call")}`;
  const lastPlace = useRef(place);
  useEffect(() => {
    document.title = `${TITLES[route.view]} · Spanloom`;
    if (lastPlace.current === place) return;
    lastPlace.current = place;
    main.current?.focus({ preventScroll: true });
    scrollTo(0, 0);
  }, [place, route.view]);

  const kept = new URLSearchParams(
    filtersOf(route.query, report).map(({ key }) => [key, route.query.get(key) ?? ""]),
  );
  return (
    <>
      <header>
        <Link to={href("overview")} class="brand">
          <svg viewBox="0 0 16 16" aria-hidden="true">
            <path d="M0 1h16v4H0zM2 6h7v4H2zM7 11h8v4H7z" />
          </svg>
          Spanloom
        </Link>
        <nav>
          {(["overview", "requests"] as const).map((view) => (
            <Link
              key={view}
              to={href(view, {}, kept)}
              aria-current={view === route.view ? "page" : undefined}
            >
              {TITLES[view]}
            </Link>
          ))}
        </nav>
        <span class="period">{period(report)}</span>
        {isLive() && (
          <button type="button" class="live" onClick={() => setPaused(!isPaused)}>
            <i class={!isUpdating ? "" : isReachable ? "good" : "bad"} />
            {!isUpdating ? "Paused" : isReachable ? "Live" : "Cannot reach the host"}
          </button>
        )}
      </header>
      <main ref={main} tabIndex={-1}>
        <CurrentView report={report} route={route} />
      </main>
    </>
  );
}

function CurrentView({ report, route }: { report: Report; route: Route }): JSX.Element {
  const { view, query } = route;
  const filters = filtersOf(query, report);
  const filtering = JSON.stringify(filters.map(({ key }) => [key, query.get(key)]));
  const requests = useMemo(() => applyFilters(filters, report), [filtering, report]);
  if (report.requests.length === 0) {
    return (
      <section class="empty">
        <h1>No traces yet</h1>
        <p>
          {isLive()
            ? "Send a request, and it will appear here."
            : "No trace had been written when this page was opened. Send a request, and reload."}
        </p>
        <p class="dim">If requests have been sent, check the sampling and the output's filters.</p>
      </section>
    );
  }
  if (view === "request") return <RequestView report={report} query={query} />;
  const View = view === "overview" ? Overview : RequestList;
  return <View report={report} requests={requests} filters={filters} query={query} />;
}

function period({ origin, requests }: Report): string {
  const [first, last] = [requests[0], requests.at(-1)];
  if (!first || !last) return "";
  const from = dateTime(origin, first.start).slice(0, 19);
  const until = dateTime(origin, last.start).slice(0, 19);
  return `${from} to ${until.startsWith(from.slice(0, 10)) ? until.slice(11) : until} UTC`;
}

function start(root: HTMLElement): void {
  let report: Report;
  try {
    report = readReport(document);
  } catch (error) {
    console.error(error);
    root.textContent = "This report is cut short. If it is still being written or copied, reload.";
    return;
  }
  render(<App first={report} />, root);
}

addEventListener("DOMContentLoaded", () => start(document.getElementById("app") ?? document.body));
