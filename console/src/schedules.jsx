// An agent's schedules, which only an approver may read and change.
import { encodePath, requestJson } from "./api.js";
import { refreshData, useAction, usePolling } from "./hooks.js";
import { escapeInvisible } from "./json.js";
import { Badge, ErrorAlert, Timestamp, formatCount, getCallerName, getSkillHref, getTaskHref } from "./components.jsx";

export function ScheduleList({ agentName }) {
  const { data, error } = usePolling(encodePath`agents/${agentName}/schedules`, ({ schedules }) =>
    schedules?.length ? 5000 : 0,
  );
  // An agent of release 0.1.0 has no such route.
  if (error ? error.status === 404 : !data?.schedules?.length) return null;
  return (
    <section class="panel stack compact" aria-label="Schedules">
      <h2>Schedules</h2>
      {error ? (
        <ErrorAlert error={new Error(`The schedules cannot be read: ${error.message}`)} />
      ) : (
        <ul class="divided-list">
          {data.schedules.map((schedule) => (
            <ScheduleRow key={schedule.name} {...{ agentName, schedule }} />
          ))}
        </ul>
      )}
    </section>
  );
}

function ScheduleRow({ agentName, schedule }) {
  const { runAction, isPending, error } = useAction();
  const name = schedule.name.slice(schedule.name.indexOf(".") + 1);
  async function postAction(action) {
    const url = encodePath`agents/${agentName}/schedules/${name}:${action}`;
    const { lastTaskId } = await requestJson(url, {})
      .catch((error) => {
        if (action === "trigger" && (!error.status || error.status >= 500))
          error.message += " The task may have started. Check the last task before you retry.";
        throw error;
      })
      .finally(refreshData);
    if (action === "trigger") location.hash = getTaskHref(lastTaskId);
  }
  // The second click of a double click would resume what the first one paused, or start a second task.
  const renderButton = (action, label) => (
    <button
      class="small"
      aria-disabled={isPending}
      onClick={(event) => event.detail > 1 || runAction(() => postAction(action))}
    >
      {label}
    </button>
  );
  return (
    <li class="schedule">
      <div class="row">
        <b class="mono">{name}</b>
        <Badge variant={schedule.pausedBy ? "warning" : "success"}>{schedule.pausedBy ? "Paused" : "Active"}</Badge>
        <span class="row align-end">
          {schedule.pausedBy ? renderButton("resume", "Resume") : renderButton("pause", "Pause")}
          {renderButton("trigger", "Trigger")}
        </span>
      </div>
      <small class="row">
        <a href={getSkillHref(schedule.skill)}>{schedule.skill}</a>
        <span>
          <code>{schedule.cron}</code> ({schedule.timezone})
        </span>
        {schedule.nextTick && (
          <span>
            Next tick: <Timestamp value={schedule.nextTick} /> (your time)
          </span>
        )}
        {schedule.pausedBy && <span>Paused by {getCallerName(schedule.pausedBy)}</span>}
        {schedule.lastTaskId && <a href={getTaskHref(schedule.lastTaskId)}>Last task</a>}
      </small>
      {schedule.skippedCount > 0 && (
        <p class="alert warning">
          It skipped {formatCount(schedule.skippedCount, "tick")} while its last task was open.
        </p>
      )}
      {schedule.lastError && (
        <p class="alert error">The last tick was rejected: {escapeInvisible(schedule.lastError)}</p>
      )}
      <ErrorAlert error={error} />
    </li>
  );
}
