// A task and its descendants, as a tree and a waterfall chart.
import { encodePath, getAgentName, isOpen } from "./api.js";
import { usePolling } from "./hooks.js";
import { TaskActions } from "./task-actions.jsx";
import { TaskDetails } from "./task-details.jsx";
import { OutcomePanel } from "./task-outcome.jsx";
import { WaitList } from "./waits.jsx";
import {
  BLOCKED_POLL_INTERVAL_MS,
  BlockedReason,
  CancelingNotice,
  EmptyState,
  Loading,
  StaleAlert,
  StatusBadge,
  Timestamp,
  formatCount,
  formatDuration,
  getCallerName,
  getSleepPollIntervalMs,
  getTaskHref,
  getTaskStatus,
  hasUnknownOutcome,
} from "./components.jsx";

function getPollIntervalMs({ hops: tasks, waits }) {
  if (getTaskStatus(tasks[0]).blocked) return BLOCKED_POLL_INTERVAL_MS;
  if (tasks[0].sleep) return getSleepPollIntervalMs(tasks[0].sleep, 300);
  if (isOpen(tasks[0])) return waits.length ? 1500 : 300;
  if (tasks.some(isOpen)) return 3000;
  const mayBeRetried = tasks[0].state === "failed" && !tasks[0].retriedAs;
  return mayBeRetried || tasks.some(hasUnknownOutcome) ? BLOCKED_POLL_INTERVAL_MS : 0;
}

export function TaskTree({ id, selectedId, getHref, user, isPage }) {
  const { data, error } = usePolling(encodePath`console/tasks/${id}`, getPollIntervalMs);
  if (!data && error?.status >= 500)
    return (
      <EmptyState title={`The task cannot be read from ${getAgentName(id)}`}>
        {error.message} This page keeps retrying.
      </EmptyState>
    );
  if (!data && error?.status === 404)
    return (
      <EmptyState title="Task not found">
        It may belong to another user, or its retention period has expired. <a href="#/tasks">See your tasks.</a>
      </EmptyState>
    );
  if (!data) return <Loading error={error} />;

  const isStale = Boolean(error);
  const tasks = data.hops.map((task) => ({ ...task, isStale }));
  const [root] = tasks;
  const delegations = new Map(
    tasks.flatMap((parent) => (parent.steps ?? []).map((step) => [step.taskId, { parent, step }])),
  );
  const spans = tasks.map((task) => {
    const step = delegations.get(task.id)?.step;
    const endTime = task.gap ? (step.ended ?? step.started) : !isOpen(task) && task.updated;
    return [Date.parse(task.created ?? step?.started ?? task.updated), endTime ? Date.parse(endTime) : Date.now()];
  });
  const startMs = Math.min(...spans.map(([start]) => start));
  const totalMs = Math.max(...spans.map(([, end]) => end - startMs), 1);
  const toPercent = (ms) => `${(100 * ms) / totalMs}%`;
  const getTaskName = (task) => task.skill ?? delegations.get(task.id)?.step.name ?? getAgentName(task.id);
  const selectedTask = tasks.find((task) => task.id === selectedId) ?? root;
  const awaitedSignal = root.steps?.find((step) => step.operation === "signal" && !step.ended);
  const getTreeHref = (taskId) => (tasks.some((task) => task.id === taskId) ? getHref : getTaskHref)(taskId);
  return (
    <>
      <header class="task-header">
        <div class="row">
          {isPage && <h1>{getTaskName(root)}</h1>}
          <span role="status">
            <StatusBadge task={root} />
          </span>
          {root.sleep && !isStale && (
            <span class="muted">
              {awaitedSignal && `waiting for the signal ${awaitedSignal.name}${root.sleep.until ? ", at most " : ""}`}
              {root.sleep.until && (
                <>
                  {root.state === "submitted" ? "for" : "until"} <Timestamp value={root.sleep.until} />
                </>
              )}
            </span>
          )}
          <TaskActions key={id} task={root} user={user} />
        </div>
        <p class="muted">
          Called by{" "}
          {root.parent ? (
            <a href={getTaskHref(root.parent)}>{getCallerName(root.caller)}</a>
          ) : (
            getCallerName(root.caller)
          )}{" "}
          · <Timestamp value={root.created} /> · {formatCount(tasks.length, "task")} shown ·{" "}
          <span class="mono">{id}</span>
          {root.retryOf && (
            <>
              {" "}
              · <a href={getTaskHref(root.retryOf)}>Continues a failed task</a>
            </>
          )}
        </p>
      </header>
      <StaleAlert error={error} />
      <CancelingNotice task={root} />
      <BlockedReason task={tasks.find((task) => task.blocked) ?? root} />
      <OutcomePanel tasks={tasks} getHref={getTreeHref} />
      <WaitList waits={data.waits} gapKinds={data.gapKinds} {...{ isStale, user }} />
      <div class="columns task-tree">
        <nav class="panel no-padding waterfall" aria-label="Task tree" onKeyDown={moveFocus}>
          {tasks.map((task, index) => {
            const [start, end] = spans[index];
            return (
              <a
                key={task.id}
                href={getHref(task.id)}
                aria-current={task === selectedTask ? "true" : undefined}
                tabIndex={task === selectedTask ? 0 : -1}
              >
                <span class="mono name" style={{ paddingLeft: `${task.depth * 14}px` }}>
                  {getTaskName(task)}
                </span>
                <span>
                  <StatusBadge task={task} />
                </span>
                <span class="track">
                  <span
                    class={`bar ${getTaskStatus(task).variant}`}
                    style={{ left: toPercent(start - startMs), width: toPercent(end - start) }}
                  />
                </span>
                <small class="numeric">{!task.gap && !(isStale && isOpen(task)) && formatDuration(end - start)}</small>
              </a>
            );
          })}
        </nav>
        <TaskDetails
          key={selectedTask.id}
          summary={selectedTask}
          name={getTaskName(selectedTask)}
          {...{ user }}
          getHref={getTreeHref}
          {...delegations.get(selectedTask.id)}
        />
      </div>
    </>
  );
}

function moveFocus(event) {
  const next = { ArrowDown: event.target.nextElementSibling, ArrowUp: event.target.previousElementSibling }[event.key];
  if (!next) return;
  event.preventDefault();
  next.focus();
  location.replace(next.href);
}
