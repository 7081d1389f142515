import { useEffect, useRef, useState } from "preact/hooks";
import { requestJson } from "./api.js";

export function useEvent(name, listener) {
  useEffect(() => {
    addEventListener(name, listener);
    return () => removeEventListener(name, listener);
  });
}

/** Parses the URL fragment, which holds all the state that a shared link needs. */
export function useRoute() {
  const [hash, setHash] = useState(location.hash);
  useEvent("hashchange", () => setHash(location.hash));
  useEffect(() => setHash(location.hash), []);
  const [route, query] = hash.replace(/^#\/?/, "").split("?");
  const decodeSegment = (part) => new URLSearchParams(`part=${part}`).get("part");
  return { parts: route.split("/").map(decodeSegment), query: Object.fromEntries(new URLSearchParams(query)) };
}

export function appendQuery(url, query) {
  const text = String(new URLSearchParams(Object.entries(query).filter(([, value]) => value)));
  return text ? `${url}?${text}` : url;
}

/** Makes every `usePolling` hook on the page fetch again. */
export const refreshData = () => dispatchEvent(new Event("refresh"));

/**
 * Fetches `url`, and again after `getIntervalMs(data)` milliseconds unless that is 0. The delay is at least a multiple
 * of the request latency, which limits the load on a large network. The last data is kept after an error.
 */
export function usePolling(url, getIntervalMs = () => 0) {
  const [state, setState] = useState({});
  useEffect(() => {
    if (!url) return;
    let timer, latestRequestId, data;
    let previousLatencyMs = 0;
    async function poll() {
      clearTimeout(timer);
      const startTime = performance.now();
      const requestId = (latestRequestId = Symbol());
      const result = await requestJson(url).catch((error) => error);
      if (latestRequestId !== requestId) return;
      const error = result instanceof Error ? result : undefined;
      data = error ? data : result;
      setState({ url, data, error });
      const intervalMs = error ? 3000 : getIntervalMs(data);
      const latencyMs = performance.now() - startTime;
      const typicalLatencyMs = Math.min(latencyMs, previousLatencyMs); // one slow request must not leave the page stale
      previousLatencyMs = latencyMs;
      if (intervalMs)
        timer = setTimeout(
          poll,
          Math.max(intervalMs, typicalLatencyMs * (intervalMs < 1000 ? 3 : 10), document.hidden ? 30_000 : 0),
        );
    }
    const pollIfVisible = () => document.hidden || poll();
    const listenerController = new AbortController();
    addEventListener("refresh", poll, { signal: listenerController.signal });
    document.addEventListener("visibilitychange", pollIfVisible, { signal: listenerController.signal });
    poll();
    return () => {
      latestRequestId = null;
      clearTimeout(timer);
      listenerController.abort();
    };
  }, [url]);
  return state.url === url ? state : {};
}

/** Runs one action at a time, and keeps its error. */
export function useAction() {
  const [state, setState] = useState({});
  const isRunning = useRef(false); // `state` changes only with the next render
  async function runAction(action) {
    if (isRunning.current) return;
    isRunning.current = true;
    setState({ isPending: true });
    try {
      await action();
      setState({});
    } catch (error) {
      setState({ error });
    } finally {
      isRunning.current = false;
    }
  }
  return { ...state, runAction };
}
