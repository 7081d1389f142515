// Tasks from the broker's task index, one in each row.
import { isOpen } from "./api.js";
import { escapeInvisible } from "./json.js";
import {
  BlockedReason,
  StatusBadge,
  Timestamp,
  formatDuration,
  getCallerName,
  getTaskHref,
  getTaskName,
  markStale,
} from "./components.jsx";

export const TaskArguments = ({ task: { preview, sensitive } }) =>
  sensitive ? (
    <small>Sensitive arguments</small>
  ) : (
    preview && <span class="line-clamp">{escapeInvisible(preview)}</span>
  );

export const TaskTable = ({ tasks, isStale, gapKinds }) => (
  <div class="panel no-padding">
    <table class="task-table">
      <thead>
        <tr>
          <th>Skill</th>
          <th>State</th>
          <th>Arguments</th>
          <th>Called by</th>
          <th class="desktop-only numeric">Duration</th>
          <th class="numeric">Updated</th>
        </tr>
      </thead>
      <tbody>
        {tasks.map((task) => (
          <tr key={task.id}>
            <td>
              <a class="mono" href={getTaskHref(task.id)}>
                {getTaskName(task)}
              </a>
            </td>
            <td>
              <StatusBadge task={markStale(task, isStale, gapKinds)} />
            </td>
            <td class="arguments">
              <TaskArguments task={task} />
              {task.key && !task.parent && <small class="line-clamp">Key: {escapeInvisible(task.key)}</small>}
              <BlockedReason task={task} isCompact />
            </td>
            <td>
              {task.parent ? (
                <a href={getTaskHref(task.parent)}>{getCallerName(task.caller)}</a>
              ) : (
                getCallerName(task.caller)
              )}
            </td>
            <td class="desktop-only numeric">
              {!isOpen(task) && task.created && formatDuration(Date.parse(task.updated) - Date.parse(task.created))}
            </td>
            <td class="numeric">
              <Timestamp value={task.updated} />
            </td>
          </tr>
        ))}
      </tbody>
    </table>
  </div>
);
