// The results of the calls that a model made, beside its answer, so that the user can check the answer against them.
import { getResultParts, getTaskUrl } from "./api.js";
import { usePolling } from "./hooks.js";
import { escapeInvisible } from "./json.js";
import { Parts } from "./parts.jsx";
import { Loading } from "./components.jsx";

/** Renders nothing unless `steps` has a model turn. */
export function SkillResults({ steps, getHref }) {
  if (!steps.some((step) => step.kind === "model")) return null;
  const calls = steps.filter((step) => step.kind === "delegate" && step.taskId);
  if (!calls.length) return <p class="muted">The model called no skill.</p>;
  return (
    <>
      <p>The skills' own results:</p>
      <ul class="divided-list" aria-label="Skill results">
        {calls.map((step) => (
          <SkillResult key={step.taskId} {...{ step, getHref }} />
        ))}
      </ul>
    </>
  );
}

/** The result is read from its own agent with the user's token, so that agent's access rules apply. */
function SkillResult({ step, getHref }) {
  const { data: task, error } = usePolling(getTaskUrl(step.taskId));
  const state = task?.status.state.replace("TASK_STATE_", "").replace("_", " ").toLowerCase();
  return (
    <li class="stack compact">
      <div class="row">
        <a class="mono" href={getHref(step.taskId)}>
          {escapeInvisible(step.name)}
        </a>
        <small>{state}</small>
      </div>
      {task ? <Parts parts={getResultParts(task)} /> : <Loading error={error} />}
    </li>
  );
}
