// A request's conversation as one timeline of turns and tools, with each miss of the prompt cache.

import { Fragment, type JSX } from "preact";
import { useMemo } from "preact/hooks";
import { end, type Report, type Request } from "../data/report";
import { totalsOf } from "../data/statistics";
import { costs, count, duration, money, percent, plural } from "../format";
import { Bar, RequestBar } from "../PhaseBar";
import { Link, requestHref } from "../route";

const MAX_TURNS = 200;
const REASONS: Record<string, string> = {
  model_changed: "the model changed",
  tools_changed: "the tools changed",
  system_changed: "the system prompt changed",
  messages_changed: "an earlier message changed",
  expired_or_evicted: "nothing changed, so it had expired or been evicted",
};

/** A sentence, if the prompt cache missed. */
export function cacheMiss({ attributes, turn, currency }: Request): string | undefined {
  const reason = attributes.get("prompt_cache.miss_reason");
  if (reason === undefined) return undefined;
  const tokens = turn?.missedTokens === undefined ? "" : ` ${plural(turn.missedTokens, "token")}`;
  const pointer = attributes.get("prompt_cache.changed");
  const cost =
    turn?.missedCost === undefined ? "" : ` That cost ${money(turn.missedCost, currency)}.`;
  return `The prompt cache missed${tokens}: ${REASONS[reason] ?? reason}${pointer ? `, at ${pointer}` : ""}.${cost}`;
}

export function Turns(props: { request: Request; report: Report }): JSX.Element | null {
  const { request, report } = props;
  const id = request.turn?.conversation;
  const all = useMemo(
    () => report.requests.filter((one) => id && one.turn?.conversation === id && !one.isRepeat),
    [report, id],
  );
  if (all.length < 2) return null;
  const first = Math.max(0, Math.min(all.indexOf(request) - MAX_TURNS / 2, all.length - MAX_TURNS));
  const shown = all.slice(first, first + MAX_TURNS);
  const start = shown[0]?.start ?? 0;
  const window = { start, duration: Math.max(Math.max(...shown.map(end)) - start, 1e-9) };

  return (
    <section class="turns">
      <h2>
        Its conversation
        <small>
          {describe(all)}
          {all.length > MAX_TURNS && ` · ${MAX_TURNS} are shown`}
        </small>
      </h2>
      {shown.map((one, index) => (
        <Fragment key={requestHref(one)}>
          {one.turn?.tools.map((tool, position) => (
            <div class="row tool" key={position}>
              <span class="label">
                <bdi>
                  {tool.name}
                  {tool.hasFailed && " failed"}
                </bdi>
                <span class="dim">{duration(tool.duration)}</span>
              </span>
              <Bar time={tool} window={window} hasFailed={tool.hasFailed} />
            </div>
          ))}
          <Link
            to={requestHref(one)}
            class="row"
            aria-current={one === request ? "true" : undefined}
          >
            <span class="label">
              <bdi>
                {first + index + 1}. {one.name}
              </bdi>
              <span class="dim">{duration(one.duration)}</span>
            </span>
            <RequestBar request={one} window={window} />
          </Link>
          {cacheMiss(one) && <p class="miss">{cacheMiss(one)}</p>}
        </Fragment>
      ))}
    </section>
  );
}

/** Each request counts once, whatever it stands for in a sample. */
function describe(requests: Request[]): string {
  const totals = totalsOf(requests.map((request) => ({ ...request, weight: 1 })));
  const cached = requests.flatMap((request) => request.cachedTokens ?? []);
  const cachedTokens = cached.reduce((sum, tokens) => sum + tokens, 0);
  const { inputTokens, outputTokens } = totals;
  return [
    plural(requests.length, "request"),
    inputTokens && `${count(inputTokens)} tokens in, ${count(outputTokens)} out`,
    inputTokens && cached.length > 0 && `${percent(cachedTokens / inputTokens)} from the cache`,
    totals.costs.size > 0 && costs(totals.costs),
  ]
    .filter(Boolean)
    .join(" · ");
}
