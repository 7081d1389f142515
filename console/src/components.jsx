// Components and formatting functions that all pages share.
import { useEffect, useState } from "preact/hooks";
import { encodePath, getAgentName, isOpen } from "./api.js";
import { escapeInvisible } from "./json.js";

export const getTaskHref = (id) => encodePath`#/tasks/${id}`;
export const getSkillHref = (name) => encodePath`#/agents/${name.split(".")[0]}/${name.slice(name.indexOf(".") + 1)}`;
export const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
/** The number of matches of a task search, whose count may have been stopped. */
export const formatTotal = ({ total, exceedsTotal }, noun) =>
  `${exceedsTotal ? "more than " : ""}${formatCount(total, noun)}`;
export const getCallerName = (caller = "") => caller.slice(caller.indexOf(":") + 1);

export const getTaskName = (task) => task.skill ?? getAgentName(task.id);
export const hasUnknownOutcome = (task) => Boolean(task.outcomeUnknown && !task.clearedBy);

/** Sets `isStale` on a task from the index if the last read failed, or if the task's agent is down. */
export const markStale = (task, isStale, gapKinds = {}) => ({
  ...task,
  isStale: isStale || gapKinds[getAgentName(task.id)] === "down",
});

// A blocked or failed task changes only when its agent is redeployed, or when a person acts on it.
export const BLOCKED_POLL_INTERVAL_MS = 5000;

/** The poll interval for a task with the metadata `sleep`. It shrinks to `awakeMs` as the timer becomes due. */
export function getSleepPollIntervalMs({ until }, awakeMs) {
  return Math.max(Math.min(until ? Date.parse(until) - Date.now() : Infinity, 3000), awakeMs);
}

export const STATE_BADGES = {
  submitted: { label: "Submitted", variant: "info" },
  working: { label: "Working", variant: "info" },
  "auth-required": { label: "Needs approval", variant: "warning" },
  "input-required": { label: "Needs an answer", variant: "warning" },
  completed: { label: "Completed", variant: "success" },
  failed: { label: "Failed", variant: "error" },
  rejected: { label: "Rejected", variant: "error" },
  canceled: { label: "Canceled", variant: "neutral" },
};

/**
 * How every page displays a task: `{ label, variant, detail, blocked }`. A condition in the task's metadata overrides
 * its A2A state. `detail` is the text that explains the status, and `blocked` is the metadata of a blocked task.
 */
export function getTaskStatus(task) {
  if (task.gap) return { label: "Unavailable", variant: "neutral", detail: task.gap };
  if (task.isStale && isOpen(task)) return { label: "Status unknown", variant: "neutral" };
  if (task.canceling && !task.compensating) return { label: "Canceling", variant: "warning" };
  if (task.blocked && task.state === "working")
    return { label: task.blocked.restored ? "Held by a restore" : "Blocked", variant: "error", blocked: task.blocked };
  if (task.sleep) return { label: task.state === "submitted" ? "Scheduled" : "Sleeping", variant: "neutral" };
  if (task.compensating && task.state === "working") return { ...STATE_BADGES.working, label: "Compensating" };
  const detail = task.state === "completed" && !task.outcomeUnknown ? undefined : task.text;
  if (hasUnknownOutcome(task)) return { label: "Outcome unknown", variant: "error", detail };
  return { label: task.state, variant: "neutral", ...STATE_BADGES[task.state], detail };
}

export const Badge = ({ variant = "neutral", children }) => <span class={`badge ${variant}`}>{children}</span>;
export const HealthBadge = ({ up }) => <Badge variant={up ? "success" : "error"}>{up ? "Up" : "Down"}</Badge>;

export function StatusBadge({ task }) {
  const { label, variant } = getTaskStatus(task);
  return <Badge variant={variant}>{label}</Badge>;
}

export const CancelingNotice = ({ task }) =>
  task.canceling &&
  !task.isStale && (
    <p class="alert warning">
      The cancellation was requested, but the task has not stopped yet. Work that cannot be interrupted, such as a plain{" "}
      <code>def</code>, may still have its effect.
    </p>
  );

/** Why a task is blocked, or nothing if it is not. The cause may be in one of its descendants. */
export function BlockedReason({ task, isCompact }) {
  const blocked = !task.canceling && task.blocked;
  return (
    blocked && (
      <div class={isCompact ? "blocked-summary" : "alert error"} role="note" aria-label="Blocked reason">
        <p class={isCompact ? "line-clamp" : "prose"}>{escapeInvisible(blocked.reason)}</p>
        {blocked.entry && (
          <p>
            Journal entry: <span class="mono">{escapeInvisible(blocked.entry)}</span>
          </p>
        )}
        {blocked.taskId !== task.id && <a href={getTaskHref(blocked.taskId)}>View the blocked child task.</a>}
      </div>
    )
  );
}

export function formatDuration(ms) {
  const [unit, unitMs] =
    [
      ["d", 864e5],
      ["h", 36e5],
      ["min", 6e4],
      ["s", 1e3],
    ].find(([, unitMs]) => ms >= unitMs) ?? [];
  return unit ? `${(ms / unitMs).toFixed(1).replace(/\.0$/, "")} ${unit}` : `${Math.max(Math.round(ms), 0)} ms`;
}

export function Timestamp({ value }) {
  const date = new Date(value);
  const isToday = date.toDateString() === new Date().toDateString();
  return (
    <time dateTime={value} title={value}>
      {date.toLocaleString([], isToday ? { timeStyle: "medium" } : { dateStyle: "medium", timeStyle: "short" })}
    </time>
  );
}

export const ErrorAlert = ({ error }) =>
  error && (
    <p class="alert error" role="alert">
      {error.message}
    </p>
  );
/** For a failed read on a page that still shows an earlier response. */
export const StaleAlert = ({ error }) =>
  error && <ErrorAlert error={{ message: `${error.message} What follows may be out of date.` }} />;
export const Loading = ({ error }) =>
  error ? (
    <ErrorAlert error={error} />
  ) : (
    <p class="loading" role="status">
      Loading…
    </p>
  );
export const EmptyState = ({ title, children }) => (
  <div class="empty-state">
    <strong>{title}</strong>
    <p>{children}</p>
  </div>
);

export function UnavailableAgents({ errorsByAgent }) {
  const names = Object.keys(errorsByAgent);
  return (
    names.length > 0 && (
      <details class="alert warning">
        <summary>
          The tasks of {names.length > 3 ? formatCount(names.length, "agent") : names.join(", ")} may be missing or out
          of date.
        </summary>
        {names.map((name) => (
          <div>
            {name}: {errorsByAgent[name]}
          </div>
        ))}
      </details>
    )
  );
}

/** Shows `text`, or `value` as JSON, with invisible characters escaped. Copy writes the unescaped text. */
export function CodeBlock({ value, text = JSON.stringify(value, null, 2) ?? "", fullHeight }) {
  const [copied, setCopied] = useState(null);
  const copyText = () => navigator.clipboard.writeText(text).then(() => setCopied(text));
  return (
    <div class="code">
      {navigator.clipboard && (
        <button type="button" class="small" onClick={copyText}>
          {copied === text ? "Copied" : "Copy"}
        </button>
      )}
      <pre tabIndex={0} class={fullHeight ? "full-height" : ""}>
        {escapeInvisible(text)}
      </pre>
    </div>
  );
}

export const Tabs = ({ label, tabs, current, getHref, variant = "tabs" }) => (
  <nav class={variant} aria-label={label}>
    {Object.entries(tabs).map(([key, name]) => (
      <a href={getHref(key)} aria-current={key === current ? "true" : undefined}>
        {name}
      </a>
    ))}
  </nav>
);

/** A component whose module is fetched when it is first rendered. */
export function loadLazily(load) {
  return (props) => {
    const [state, setState] = useState({});
    useEffect(
      () =>
        void load().then(
          (module) => setState({ Loaded: module.default }),
          () => setState({ error: new Error("A script failed to load. Reload the page.") }),
        ),
      [],
    );
    return state.Loaded ? <state.Loaded {...props} /> : <Loading error={state.error} />;
  };
}

export const SchemaForm = loadLazily(() => import("./form.jsx"));
