// Keeps the admin listener's page up to date.

import { useEffect, useRef, useState } from "preact/hooks";
import { type Report, readReport } from "./data/report";

const PERIOD_MS = 2000;
/** Making the page takes the host's processor, so that gets at most one part in this many of the time. */
const REST_FACTOR = 10;

/** Only that page may connect to anything. */
export function isLive(): boolean {
  const policy = document.querySelector("meta[http-equiv]")?.getAttribute("content");
  return policy?.includes("connect-src 'self'") ?? false;
}

export function useUpdates(first: Report, isOn: boolean): { report: Report; isReachable: boolean } {
  const [report, setReport] = useState(first);
  const [isReachable, setReachable] = useState(true);
  const version = useRef("");

  useEffect(() => {
    if (!isOn) return;
    const stop = new AbortController();
    const update = async (): Promise<void> => {
      // An address with a password in it would be refused.
      const response = await fetch(location.origin + location.pathname, {
        headers: version.current ? { "If-None-Match": version.current } : {},
        signal: stop.signal,
      });
      if (response.status === 304) return;
      if (!response.ok) throw new Error(`status ${response.status}`);
      // Its style would break this page's policy while it is parsed.
      const body = (await response.text()).split(/^<body>$/m)[1] ?? "";
      setReport(readReport(new DOMParser().parseFromString(body, "text/html")));
      version.current = response.headers.get("ETag") ?? "";
    };
    const poll = async (): Promise<void> => {
      const began = performance.now();
      if (!document.hidden) {
        const hasWorked = await update().then(
          () => true,
          () => false,
        );
        if (stop.signal.aborted) return;
        setReachable(hasWorked);
      }
      timer = setTimeout(poll, Math.max(PERIOD_MS, REST_FACTOR * (performance.now() - began)));
    };
    let timer = setTimeout(poll, PERIOD_MS);
    return () => {
      stop.abort();
      clearTimeout(timer);
    };
  }, [isOn]);
  return { report, isReachable };
}
