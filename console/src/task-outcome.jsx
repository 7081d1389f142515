// Why a task ended, which effects it had, and which compensations ran.
import { isOpen } from "./api.js";
import { escapeInvisible } from "./json.js";
import { Badge, getTaskHref, getTaskName, getTaskStatus } from "./components.jsx";

const COMPENSATION_LABELS = {
  completed: "Completed",
  failed: "Failed",
  unknown: "May not have completed",
  not_run: "Not run",
  missing: "Has no compensation",
};

const ReportList = ({ title, children }) => (
  <div>
    <h3>{title}</h3>
    <ul class="divided-list report-list" aria-label={title} tabIndex={0}>
      {children}
    </ul>
  </div>
);

/** Unknown outcomes come first, because they need a person. */
export const EffectList = ({ effects = [], getHref = getTaskHref }) =>
  effects.length > 0 && (
    <ReportList title="Effects">
      {effects
        .toSorted((a, b) => (b.outcome === "unknown") - (a.outcome === "unknown"))
        .map(({ taskId, skill, outcome, edited }) => (
          <li class="row">
            <a class="mono" href={getHref(taskId)}>
              {skill}
            </a>
            {outcome === "completed" ? (
              <Badge variant="success">Completed</Badge>
            ) : (
              <Badge variant="error">May have happened</Badge>
            )}
            {edited && <small>with an approver's edits</small>}
          </li>
        ))}
    </ReportList>
  );

const CompensationList = ({ reports = [] }) =>
  reports.length > 0 && (
    <ReportList title="Compensations">
      {reports.map(({ name, outcome, reason }) => (
        <li class="row">
          <span class="mono">{escapeInvisible(name)}</span>
          <Badge variant={outcome === "completed" ? "success" : "error"}>{COMPENSATION_LABELS[outcome]}</Badge>
          {reason && <small>{escapeInvisible(reason)}</small>}
        </li>
      ))}
    </ReportList>
  );

/** `getHref` returns the link to a task in `task`'s tree. */
export function TaskOutcome({ task, getHref }) {
  const { detail } = getTaskStatus(task);
  return (
    <>
      {detail && <p class="prose">{escapeInvisible(detail)}</p>}
      <EffectList effects={task.effects} getHref={getHref} />
      <CompensationList reports={task.compensations} />
      {task.clearedBy && <p>{task.clearedBy} cleared the unknown outcome.</p>}
      {task.retriedAs && (
        <p>
          It was retried. <a href={getTaskHref(task.retriedAs)}>Open the task that continues it.</a>
        </p>
      )}
    </>
  );
}

/** The outcome of the first of `tasks`, which are its tree in depth-first order. */
export function OutcomePanel({ tasks, getHref }) {
  const [root, ...descendants] = tasks;
  const isCompleted = root.state === "completed";
  if (isOpen(root) || (isCompleted && !root.effects && !root.compensations && !root.outcomeUnknown)) return null;
  const lastFailure = descendants
    .filter((task) => ["failed", "rejected"].includes(task.state))
    .filter((task) => !descendants.some((child) => child.parent === task.id && child.state === task.state))
    .reduce((last, task) => (last && Date.parse(last.updated) > Date.parse(task.updated) ? last : task), undefined);
  return (
    <section
      class={`panel stack compact outcome ${getTaskStatus(root).variant}`}
      aria-label="Outcome"
      data-outcome={isCompleted ? undefined : ""}
    >
      {!isCompleted && <h2>Why it ended</h2>}
      <TaskOutcome task={root} getHref={getHref} />
      {lastFailure && root.state === lastFailure.state && (
        <p class="muted">
          The last descendant that {lastFailure.state === "failed" ? "failed" : "was rejected"} is{" "}
          <a class="mono" href={getHref(lastFailure.id)}>
            {getTaskName(lastFailure)}
          </a>
          .
        </p>
      )}
    </section>
  );
}
