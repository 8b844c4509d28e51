// Every view is in the URL's fragment, so that Back and links work from a file too.

import type { ComponentChildren, JSX } from "preact";
import { useEffect, useMemo, useState } from "preact/hooks";
import type { Request } from "./data/report";

export type View = "overview" | "requests" | "request";
export type Changes = Record<string, string | undefined>;

export interface Route {
  view: View;
  query: URLSearchParams;
}

export function useRoute(): Route {
  const [hash, setHash] = useState(location.hash);
  useEffect(() => {
    const follow = (): void => setHash(location.hash);
    follow();
    addEventListener("hashchange", follow);
    return () => removeEventListener("hashchange", follow);
  }, []);
  return useMemo(() => parse(hash), [hash]);
}

function parse(hash: string): Route {
  const [, view, query] = hash.match(/^#\/(requests|request|overview)(?:\?(.*))?$/) ?? [];
  return { view: (view ?? "overview") as View, query: new URLSearchParams(query) };
}

/** An undefined or empty value removes its key. */
export function href(view: View, changes: Changes = {}, base?: URLSearchParams): string {
  const query = new URLSearchParams(base);
  for (const [key, value] of Object.entries(changes)) {
    if (value) query.set(key, value);
    else query.delete(key);
  }
  return `#/${view}${`${query}` ? `?${query}` : ""}`;
}

/** The same view with other parameters. A list goes back to its first page. */
export function changed(changes: Changes): string {
  const { view, query } = parse(location.hash);
  return href(view, { page: undefined, ...changes }, query);
}

export function requestHref(request: Request): string {
  return href("request", { trace: request.trace.id, call: callOf(request) });
}

/** Tells a trace's requests apart. */
export function callOf({ trace, part, span }: Request): string {
  const number = trace.parts.indexOf(part);
  return number === 0 && span === 0 ? "" : `${number}.${span}`;
}

export function go(target: string): void {
  location.hash = target;
}

/** For typing and zooming, whose every step Back should not repeat. */
export function replace(target: string): void {
  location.replace(location.href.replace(/(#.*)?$/, () => target));
}

interface LinkProps {
  to: string;
  class?: string;
  title?: string;
  "aria-label"?: string;
  "aria-current"?: "page" | "true" | undefined;
  children?: ComponentChildren;
}

export function Link({ to, ...rest }: LinkProps): JSX.Element {
  // In a notebook's frame, the browser would resolve the address against the notebook's own.
  const follow = (event: MouseEvent): void => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    event.stopPropagation();
    go(to);
  };
  return <a href={to} onClick={follow} {...rest} />;
}
