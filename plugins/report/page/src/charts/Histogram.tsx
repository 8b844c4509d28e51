// The distribution of one measure. A bar leads to its requests.

import { scaleLinear } from "d3-scale";
import type { JSX } from "preact";
import { useMemo } from "preact/hooks";
import type { Request } from "../data/report";
import { groupBy, type Measure } from "../data/statistics";
import { duration, plural, shortCount, tickDuration } from "../format";
import { href, Link } from "../route";
import { Axes, FLOOR, HEIGHT, logScale, logTicks, MARGIN, MIN_SECONDS, useWidth } from "./frame";

const BINS = 24;

interface Props {
  /** In the order of the measure, and not empty. */
  ranked: Request[];
  measure: Measure;
  label: string;
  query: URLSearchParams;
}

export function Histogram({ ranked, measure, label, query }: Props): JSX.Element {
  const [box, width] = useWidth();
  const { scale, bins } = useMemo(() => {
    const scale = logScale(ranked[0]?.[measure] ?? 0, ranked.at(-1)?.[measure] ?? 0);
    const binOf = (request: Request): number =>
      Math.floor(BINS * scale(Math.max(request[measure] ?? 0, MIN_SECONDS)));
    const bins = [...groupBy(ranked, binOf)].map(([bin, requests]) => ({
      from: scale.invert(bin / BINS),
      to: scale.invert((bin + 1) / BINS),
      weight: requests.reduce((sum, request) => sum + request.weight, 0),
    }));
    return { scale, bins };
  }, [ranked, measure]);
  const x = scale.copy().range([MARGIN.left, width - MARGIN.right]);
  const y = scaleLinear([0, Math.max(...bins.map((bin) => bin.weight))], [FLOOR, MARGIN.top]);
  const counts = y.ticks(3).filter(Number.isInteger);

  return (
    <div class="chart histogram" ref={box}>
      <svg width={width} height={HEIGHT}>
        <title>{`The distribution of ${label.toLowerCase()}`}</title>
        <Axes
          width={width}
          x={logTicks(x, Math.max(2, width / 75)).map((value) => ({
            at: x(value),
            label: tickDuration(value),
          }))}
          y={counts.map((value) => ({ at: y(value), label: shortCount(value) }))}
        />
        {bins.map(({ from, to, weight }) => {
          const range = { [`min.${measure}`]: `${from}`, [`max.${measure}`]: `${to}` };
          const text = `${duration(from)} to ${duration(to)}: ${plural(weight, "request")}`;
          const across = { x: x(from), width: Math.max(1, x(to) - x(from) - 1) };
          // A rare slow request must not vanish beside a tall bar.
          const height = Math.max(2, FLOOR - y(weight));
          return (
            <Link key={from} to={href("requests", range, query)} aria-label={text}>
              <title>{text}</title>
              <rect class="target" {...across} y={MARGIN.top} height={FLOOR - MARGIN.top} />
              <rect {...across} y={FLOOR - height} height={height} rx={1} />
            </Link>
          );
        })}
      </svg>
    </div>
  );
}
