// Everything that needs a person: approvals, questions, unknown outcomes and blocked tasks.
import { appendQuery } from "./hooks.js";
import { TaskActions } from "./task-actions.jsx";
import { TaskOutcome } from "./task-outcome.jsx";
import { TaskArguments, TaskTable } from "./task-table.jsx";
import { WaitList } from "./waits.jsx";
import {
  BlockedReason,
  EmptyState,
  Loading,
  StaleAlert,
  StatusBadge,
  Timestamp,
  UnavailableAgents,
  formatTotal,
  getCallerName,
  getTaskHref,
  getTaskName,
  markStale,
} from "./components.jsx";

const countItems = ({ total, unknownOutcomes, blocked }) => total + unknownOutcomes.total + blocked.total;

/** The text for the navigation bar and the tab's title. It is empty only if the inbox is known to be. */
export function formatInboxCount({ data, error }) {
  if (error) return "?";
  if (!data) return "";
  const count = countItems(data);
  if (data.complete && !data.unknownOutcomes.exceedsTotal && !data.blocked.exceedsTotal)
    return count ? String(count) : "";
  return count ? `${count}+` : "?";
}

export function InboxPage({ inbox: { data, error }, user }) {
  if (!data) return <Loading error={error} />;
  const { waits, total, unreadable, unknownOutcomes, blocked, gapKinds } = data;
  const isStale = Boolean(error);
  return (
    <>
      <header>
        <h1>Inbox</h1>
        <p class="muted">
          {isStale || !data.complete ? "Last known: " : ""}
          {total === 1 ? "1 approval or question" : `${total.toLocaleString("en")} approvals and questions`} ·{" "}
          <a href="#/tasks?state=unknown">{formatTotal(unknownOutcomes, "unknown outcome")}</a> ·{" "}
          <a href="#/tasks?state=blocked">{formatTotal(blocked, "blocked task")}</a>
        </p>
      </header>
      <StaleAlert error={error} />
      <UnavailableAgents errorsByAgent={data.gaps} />
      {data.more && (
        <p class="alert info">
          The inbox reads only the oldest waiting tasks. Find the others among those that{" "}
          <a href="#/tasks?state=auth-required&delegated=1">need approval</a> or{" "}
          <a href="#/tasks?state=input-required&delegated=1">need an answer</a>.
        </p>
      )}
      <WaitList {...{ waits, gapKinds, isStale, user }} inInbox />
      {unreadable.length > 0 && (
        <section class="stack compact" aria-label="Unreadable tasks">
          <h2>Waiting when their agent was last read</h2>
          <TaskTable tasks={unreadable} isStale />
        </section>
      )}
      <ReviewSection title="Unknown outcomes" state="unknown" page={unknownOutcomes} {...{ gapKinds, isStale, user }} />
      <ReviewSection title="Blocked tasks" state="blocked" page={blocked} {...{ gapKinds, isStale, user }} />
      {!countItems(data) && !data.more && data.complete && !isStale && (
        <EmptyState title="Nothing waits for you">
          Approvals, questions, unknown outcomes and blocked tasks appear here. The tab's title shows their count.
        </EmptyState>
      )}
    </>
  );
}

function ReviewSection({ title, state, page: { tasks, total, exceedsTotal }, gapKinds, isStale, user }) {
  if (!tasks.length) return null;
  return (
    <section class="stack compact" aria-label={title}>
      <h2>{title}</h2>
      <ul class="stack compact">
        {tasks.map((task) => (
          <li class="panel stack compact outcome error" key={task.id}>
            <div class="row">
              <a class="mono" href={getTaskHref(task.id)}>
                {getTaskName(task)}
              </a>
              <StatusBadge task={markStale(task, isStale, gapKinds)} />
              <small>
                {getCallerName(task.caller)} · <Timestamp value={task.updated} />
              </small>
              <TaskActions {...{ task, user }} />
            </div>
            <TaskArguments task={task} />
            {state === "blocked" ? <BlockedReason task={task} /> : <TaskOutcome task={task} />}
          </li>
        ))}
      </ul>
      {total > tasks.length && (
        <p class="muted">
          These are the newest {tasks.length}.{" "}
          <a href={appendQuery("#/tasks", { state })}>
            List all{exceedsTotal ? "" : ` ${total.toLocaleString("en")}`}.
          </a>
        </p>
      )}
    </section>
  );
}
