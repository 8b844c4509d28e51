// The controls that choose requests, and the filters in force.

import type { JSX } from "preact";
import { useEffect, useMemo, useRef, useState } from "preact/hooks";
import { ATTRIBUTE, type Filter } from "./data/filter";
import type { Report, Request } from "./data/report";
import { attributeKeys, groupBy } from "./data/statistics";
import { changed, go, Link, replace } from "./route";

/** What the overview and the list are given. `requests` are those that the filters admit. */
export interface ViewProps {
  report: Report;
  requests: Request[];
  filters: Filter[];
  query: URLSearchParams;
}

const MAX_OPTIONS = 200;
const TYPING_PAUSE_MS = 200;

export function FilterBar({ report, query }: ViewProps): JSX.Element {
  const keys = useMemo(() => attributeKeys(report.requests), [report]);
  const [key, setKey] = useState("");
  const models = useMemo(() => commonest(report, (request) => request.model), [report]);
  const values = useMemo(
    () => (key ? commonest(report, (request) => request.attributes.get(key)) : []),
    [report, key],
  );
  const choice = (name: string, label: string, options: string[][]): JSX.Element => (
    <select
      aria-label={label}
      value={query.get(name) ?? ""}
      onChange={(event) => go(changed({ [name]: event.currentTarget.value }))}
    >
      <option value="">Any {label.toLowerCase()}</option>
      {options.map(([value, text = value]) => (
        <option key={value} value={value}>
          {text}
        </option>
      ))}
    </select>
  );
  const time = (name: string, label: string): JSX.Element => (
    <label>
      {label}
      <input
        type="datetime-local"
        step="1"
        value={query.get(name)?.slice(0, 19) ?? ""}
        onChange={(event) => replace(changed({ [name]: event.currentTarget.value }))}
      />
    </label>
  );
  return (
    <search class="filters">
      <SearchBox text={query.get("q") ?? ""} />
      {choice("model", "Model", models)}
      {choice("outcome", "Outcome", [
        ["failed", "Failed"],
        ["succeeded", "Succeeded"],
        ["nan", "NaN or infinity"],
      ])}
      <select aria-label="Attribute" onChange={(event) => setKey(event.currentTarget.value)}>
        <option value="">Attribute…</option>
        {keys.map((name) => (
          <option key={name}>{name}</option>
        ))}
      </select>
      {key && choice(ATTRIBUTE + key, "Value", values)}
      {time("from", "From")}
      {time("until", "Until")}
    </search>
  );
}

function SearchBox({ text }: { text: string }): JSX.Element {
  const input = useRef<HTMLInputElement>(null);
  const timer = useRef<ReturnType<typeof setTimeout>>(undefined);
  useEffect(() => {
    if (input.current && input.current.value.trim() !== text) input.current.value = text;
  }, [text]);
  useEffect(() => {
    const focus = (event: KeyboardEvent): void => {
      if (event.key !== "/" || event.target instanceof HTMLInputElement) return;
      event.preventDefault();
      input.current?.focus();
    };
    addEventListener("keydown", focus);
    return () => {
      removeEventListener("keydown", focus);
      clearTimeout(timer.current);
    };
  }, []);
  const search = (): void => replace(changed({ q: input.current?.value.trim() }));
  return (
    <input
      ref={input}
      type="search"
      aria-label="Search"
      placeholder="Text, trace id, request id or key=value   ( / )"
      onInput={() => {
        clearTimeout(timer.current);
        timer.current = setTimeout(search, TYPING_PAUSE_MS);
      }}
    />
  );
}

export function FilterChips({ filters }: { filters: Filter[] }): JSX.Element | null {
  if (filters.length === 0) return null;
  const none = Object.fromEntries(filters.map(({ key }) => [key, undefined]));
  return (
    <p class="chips">
      {filters.map(({ key, label }) => (
        <Link key={key} to={changed({ [key]: undefined })} class="chip" title="Remove this filter">
          <bdi>{label}</bdi> ×
        </Link>
      ))}
      <Link to={changed(none)}>Clear all</Link>
    </p>
  );
}

function commonest(report: Report, value: (request: Request) => string | undefined): string[][] {
  const groups = [...groupBy(report.requests, value)].sort((a, b) => b[1].length - a[1].length);
  return groups.flatMap(([name]) => (name ? [[name]] : [])).slice(0, MAX_OPTIONS);
}
