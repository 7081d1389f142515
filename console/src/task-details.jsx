// One task in its four phases: describe, decide, execute and observe.
import { TERMINAL_STATES, encodePath, getAgentName, getResultParts, getTaskInfo, getTaskUrl, isOpen } from "./api.js";
import { DecisionList } from "./approval.jsx";
import { usePolling } from "./hooks.js";
import { escapeInvisible, toNumber } from "./json.js";
import { Parts } from "./parts.jsx";
import { SkillResults } from "./skill-results.jsx";
import { TaskActions } from "./task-actions.jsx";
import { TaskOutcome } from "./task-outcome.jsx";
import {
  BLOCKED_POLL_INTERVAL_MS,
  Badge,
  CodeBlock,
  EmptyState,
  Loading,
  Timestamp,
  formatDuration,
  getCallerName,
  getSkillHref,
  getSleepPollIntervalMs,
  getTaskStatus,
  hasUnknownOutcome,
} from "./components.jsx";

/** A signed download URL in a result expires after one hour at the earliest. */
const DOWNLOAD_URL_REFRESH_MS = 30 * 60_000;

function getPollIntervalMs(task) {
  if (TERMINAL_STATES.includes(task.status.state.replace("TASK_STATE_", "").toLowerCase())) return 0;
  const { sleep, blocked } = getTaskInfo(task);
  if (sleep) return getSleepPollIntervalMs(sleep, 700);
  return blocked ? BLOCKED_POLL_INTERVAL_MS : 700;
}

export function TaskDetails({ summary, name, parent, step, user, getHref }) {
  const { data: task, error } = usePolling(
    !summary.gap && getTaskUrl(summary.id),
    (task) => getPollIntervalMs(task) || DOWNLOAD_URL_REFRESH_MS,
  );
  const card = usePolling(encodePath`console/agents/${getAgentName(summary.id)}`).data;
  const { detail } = getTaskStatus(summary);
  if (summary.gap) return <EmptyState title={`${name} is unavailable`}>{detail}</EmptyState>;
  const selectionStep = parent?.steps
    .slice(0, parent.steps.indexOf(step))
    .findLast((parentStep) => parentStep.candidates?.some((candidate) => candidate.name === name));
  const localSteps =
    summary.steps?.filter((localStep) => localStep.kind !== "delegate" || (localStep.attempt && !localStep.taskId)) ??
    [];
  const { approval } = summary;
  const hasEnded = !isOpen(summary);
  const result = task ? getResultParts(task) : [];
  const request = task ? <Parts parts={task.history?.[0]?.parts ?? []} taskId={task.id} /> : <Loading error={error} />;
  return (
    <section class="panel stack" aria-label="Selected task">
      <div class="row">
        <h2 class="mono">{name}</h2>
        {parent && hasUnknownOutcome(summary) && <TaskActions task={summary} user={user} />}
      </div>
      {parent && hasEnded && <TaskOutcome task={summary} getHref={getHref} />}
      <ol class="steps">
        <li>
          <h3>Describe</h3>
          <p>
            {card?.skills.find((tool) => tool.name === name)?.description.split("\n")[0]}{" "}
            <a href={getSkillHref(name)}>View its card.</a>
          </p>
        </li>
        <li>
          <h3>Decide</h3>
          {selectionStep ? (
            <>
              <p>
                {getCallerName(summary.caller)} searched for “{selectionStep.name}”.
              </p>
              <Candidates step={selectionStep} selectedName={name} />
            </>
          ) : (
            <p>{getCallerName(summary.caller)} called it.</p>
          )}
        </li>
        <li>
          <h3>Execute</h3>
          {approval?.editedArguments ? (
            <>
              <p>{summary.state === "completed" ? "It ran with" : "It was approved with"} these edited arguments:</p>
              <CodeBlock value={approval.editedArguments} />
              <details>
                <summary>Requested arguments</summary>
                {request}
              </details>
            </>
          ) : (
            <>
              {summary.state === "auth-required" && <p>Requested arguments:</p>}
              {request}
            </>
          )}
          {step?.attempt && <p>This is attempt {step.attempt} of the call.</p>}
          {approval && <DecisionList decisions={approval.decisions ?? [approval]} />}
          {summary.progress && <ProgressBar {...summary.progress} />}
          {localSteps.length > 0 && (
            <ul class="divided-list">
              {localSteps.map((localStep) => (
                <StepItem step={localStep} hasTaskEnded={hasEnded} />
              ))}
            </ul>
          )}
          {summary.answers && <AnswerList answers={summary.answers} history={task?.history} />}
        </li>
        <li data-outcome={task && !getPollIntervalMs(task) ? "" : undefined}>
          <h3>Observe</h3>
          {!hasEnded && detail && !summary.state.endsWith("-required") && (
            <p class="prose">{escapeInvisible(detail)}</p>
          )}
          <Parts parts={result} />
          {task && !result.length && <p class="muted">{describeMissingResult(task, error)}</p>}
          {hasEnded && <SkillResults steps={summary.steps ?? []} getHref={getHref} />}
        </li>
      </ol>
    </section>
  );
}

function StepItem({ step, hasTaskEnded }) {
  const isPending = !step.ended && !hasTaskEnded;
  return (
    <li class="step-item">
      <small>{step.operation ?? step.kind}</small>
      <div>
        <div class="row">
          <span>{step.name}</span>
          {step.attempt && <small>attempt {step.attempt}</small>}
          {step.error && <Badge variant="error">{step.error}</Badge>}
          {step.dueAt && (isPending || step.operation === "timer") && (
            <small>
              {step.kind === "ask" || step.operation === "signal" ? "timeout" : "due"} <Timestamp value={step.dueAt} />
            </small>
          )}
        </div>
        {step.sender && <small>From {getCallerName(step.sender)}. </small>}
        {step.said && <small>{step.said}</small>}
        {step.candidates?.length > 0 && (
          <details>
            <summary>Candidates</summary>
            <Candidates step={step} />
          </details>
        )}
      </div>
      <small class="numeric">
        {step.ended
          ? formatDuration(Date.parse(step.ended) - Date.parse(step.started))
          : isPending
            ? "open"
            : "unfinished"}
      </small>
    </li>
  );
}

function describeMissingResult(task, error) {
  if (getTaskInfo(task).deleted) return "Its retention period has expired, so only its outcome remains.";
  if (!getPollIntervalMs(task)) return "It returned no result.";
  return error ? `Its result is unknown. ${error.message}` : "No result yet.";
}

const AnswerList = ({ answers, history = [] }) => (
  <ul class="divided-list" aria-label="Answers">
    {answers.map(({ messageId, by, via, at }) => (
      <li class="stack compact">
        <p>
          Answered by {getCallerName(by)}
          {via && `, according to ${getCallerName(via)}`}{" "}
          <small>
            <Timestamp value={at} />
          </small>
        </p>
        <Parts parts={history.find((message) => message.messageId === messageId)?.parts ?? []} />
      </li>
    ))}
  </ul>
);

function ProgressBar({ done, total, failed }) {
  const [doneCount, totalCount, failedCount] = [done, total, failed ?? 0].map(toNumber);
  return (
    <p class="row">
      <progress aria-label="Items done" value={doneCount} max={totalCount} />
      <small class="numeric">
        {doneCount.toLocaleString()} of {totalCount.toLocaleString()}
        {failedCount > 0 && `, ${failedCount.toLocaleString()} failed`}
      </small>
    </p>
  );
}

const Candidates = ({ step, selectedName }) => (
  <ol class="divided-list">
    {step.candidates.map(({ name, score }) => (
      <li class="row">
        <a class="mono" href={getSkillHref(name)}>
          {name}
        </a>
        {name === selectedName && <small>called</small>}
        <small class="align-end">{toNumber(score).toFixed(2)}</small>
      </li>
    ))}
  </ol>
);
