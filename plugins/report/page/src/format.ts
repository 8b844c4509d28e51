// Numbers and times as people read them. Times are in UTC, as in the terminal and the usage log.

const UNKNOWN = "–";

export function duration(seconds: number | undefined): string {
  if (seconds === undefined) return UNKNOWN;
  if (seconds < 0.00099995) return `${(seconds * 1e6).toFixed(seconds < 1e-5 ? 1 : 0)} µs`;
  if (seconds < 0.99995) return `${(seconds * 1e3).toFixed(1)} ms`;
  return `${seconds.toFixed(seconds < 999.995 ? 2 : 0)} s`;
}

/** For an axis, without trailing zeros. */
export function tickDuration(seconds: number): string {
  const [scale, unit] = seconds >= 1 ? [1, "s"] : seconds >= 1e-3 ? [1e3, "ms"] : [1e6, "µs"];
  return seconds === 0 ? "0" : `${Number((seconds * scale).toPrecision(7))} ${unit}`;
}

const whole = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });
const compact = new Intl.NumberFormat("en-US", {
  notation: "compact",
  maximumSignificantDigits: 3,
});
const small = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 3 });
const cents = new Intl.NumberFormat("en-US", {
  minimumFractionDigits: 2,
  maximumFractionDigits: 2,
});

export function count(number: number | undefined): string {
  return number === undefined ? UNKNOWN : whole.format(number);
}

export function shortCount(number: number | undefined): string {
  return number !== undefined && number >= 1e5 ? compact.format(number) : count(number);
}

export function plural(number: number, noun: string): string {
  return `${count(number)} ${noun}${Math.round(number) === 1 ? "" : "s"}`;
}

export function percent(share: number): string {
  return `${small.format(share * 100)}%`;
}

export function money(amount: number | undefined, currency = ""): string {
  if (amount === undefined) return UNKNOWN;
  const number = (amount < 1 ? small : cents).format(amount);
  return currency === "USD" ? `$${number}` : `${number} ${currency}`.trim();
}

export function costs(byCurrency: Map<string, number>): string {
  return [...byCurrency].map(([currency, sum]) => money(sum, currency)).join(" + ") || UNKNOWN;
}

/** As in `2026-01-31T08:00:00.000`. `origin` is in milliseconds. */
export function isoTime(origin: number, seconds: number): string {
  return new Date(origin + seconds * 1000).toISOString().slice(0, -1);
}

export function dateTime(origin: number, seconds: number): string {
  return isoTime(origin, seconds).replace("T", " ");
}
