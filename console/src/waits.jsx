// The cards of pending approvals and questions.
import { useEffect, useState } from "preact/hooks";
import { encodePath, getAgentName, getTaskInfo, getTaskUrl, isOpen, postTaskAction, sendAnswer } from "./api.js";
import { ApprovalControls, DecisionList, PolicySummary } from "./approval.jsx";
import { refreshData, useAction, usePolling } from "./hooks.js";
import { usePointerGuard } from "./input-guard.js";
import { escapeInvisible } from "./json.js";
import { FileDownloads } from "./parts.jsx";
import { CancelButton } from "./task-actions.jsx";
import {
  Badge,
  CancelingNotice,
  CodeBlock,
  ErrorAlert,
  Loading,
  SchemaForm,
  StatusBadge,
  Timestamp,
  getCallerName,
  getTaskHref,
  getTaskName,
} from "./components.jsx";

const STRING_SCHEMA = { type: "string" };

/** The wait's text without the policy and its progress, which the card shows separately. */
const getWaitText = (wait) => (wait.policy ? wait.text.split(" Policy: ")[0] : wait.text);

/**
 * Covers all that the user decides on. A change to any of it creates a new card, with new controls. Another person's
 * approval changes the id of a wait under a policy, but keeps the card and the input typed into it.
 */
const getWaitKey = (wait) =>
  JSON.stringify([wait.taskId, wait.policy ? null : wait.id, wait.digest, getWaitText(wait), wait.answerSchema]);

const listWaits = (task) => getTaskInfo(task).waits ?? [];

/**
 * Append-only: a resolved wait keeps its card, so that no other card moves under the pointer.
 * `isStale` means that the last read of `waits` failed.
 */
export function WaitList({ waits, gapKinds, isStale, user, inInbox }) {
  const [renderedWaits] = useState(() => new Map());
  const listedWaits = new Map(waits.map((wait) => [getWaitKey(wait), wait]));
  listedWaits.forEach((wait, key) => renderedWaits.set(key, wait));
  return [...renderedWaits].map(([key, wait]) => (
    <WaitCard
      key={key}
      lastListedWait={wait}
      isListed={listedWaits.has(key)}
      isUnreadable={isStale || (!listedWaits.has(key) && gapKinds[getAgentName(wait.taskId)] === "down")}
      {...{ user, inInbox }}
    />
  ));
}

/** A list omits a wait for several reasons, so only the waiting task can tell whether it was resolved. */
function useWaitState({ lastListedWait, isListed, isUnreadable, user }) {
  const findWait = (task) => listWaits(task).find((wait) => getWaitKey(wait) === getWaitKey(lastListedWait));
  const taskId = user.kind === "anonymous" ? lastListedWait.top : lastListedWait.taskId;
  const { data: task, error } = usePolling(
    !isListed && !isUnreadable && `${getTaskUrl(taskId)}?historyLength=0`,
    (task) => (findWait(task) ? 3000 : 0),
  );
  const wait = { ...lastListedWait, ...(task && findWait(task)) };
  if (isUnreadable || error) return { wait, state: "unknown" };
  if (task && !findWait(task))
    return { wait, state: "resolved", info: task.id === wait.taskId ? getTaskInfo(task) : {} };
  return { wait, state: "pending" };
}

/** What became of `wait`, from the metadata of its task: `{ summary, decisions }`. */
function describeResolution(wait, { waits = [], approval, answers = [] }) {
  const answer = answers.find(({ questionId }) => questionId === wait.id);
  if (answer) return { summary: `Answered by ${getCallerName(answer.by)}` };
  if (!wait.digest) return {};
  const successor = waits.find(({ taskId, digest }) => taskId === wait.taskId && digest);
  if (successor) return { summary: "Replaced by a new request", decisions: successor.policy?.decisions };
  const summary = approval && `${approval.granted ? "Approved" : "Denied"} by ${approval.by}`;
  return { summary: approval?.editedArguments ? `${summary}, with edits` : summary, decisions: approval?.decisions };
}

function WaitCard(props) {
  const { isListed, user, inInbox } = props;
  const { wait, state, info } = useWaitState(props);
  const { runAction, isPending, error } = useAction();
  const cancelAction = useAction();
  // The agent has confirmed this user's response to the wait with `waitId`.
  const [response, setResponse] = useState();
  const [hasRequestedCancel, setHasRequestedCancel] = useState(false);
  const controlsRef = usePointerGuard();
  useEffect(() => void (isListed && setResponse(undefined)), [isListed]); // a deploy or a restore can reopen a wait

  const recordResponse = (label) => (setResponse({ label, waitId: wait.id }), refreshData());
  const sendDecision = (action, buildBody) =>
    runAction(async () => {
      const task = await postTaskAction(wait.taskId, action, { ...buildBody(), digest: wait.digest });
      const needsMore = listWaits(task).some(({ taskId, digest }) => taskId === wait.taskId && digest);
      recordResponse(action === "deny" ? "Denied" : needsMore ? "Approval recorded" : "Approved");
    });
  function cancelTree() {
    setHasRequestedCancel(true);
    cancelAction.runAction(() => postTaskAction(wait.top, "cancel").finally(refreshData));
  }
  const closedLabel =
    response?.waitId === wait.id ? response.label : { resolved: "No longer pending", unknown: "Status unknown" }[state];
  const { summary, decisions = wait.policy?.decisions } = info ? describeResolution(wait, info) : {};
  const cancelButton = inInbox && wait.mayCancel && (
    <span class="align-end">
      <CancelButton taskId={wait.top} isPending={cancelAction.isPending} onConfirm={cancelTree} />
    </span>
  );
  return (
    <article class={`panel stack ${closedLabel ? "resolved" : "pending"}`}>
      <div class="row">
        <h2 class="mono">{wait.skill || wait.taskId}</h2>
        <span role="status">
          <Badge variant={closedLabel ? "neutral" : "warning"}>
            {closedLabel || (wait.kind === "approval" ? "Needs approval" : "Needs an answer")}
          </Badge>
        </span>
        {summary && <small>{escapeInvisible(summary)}</small>}
        {inInbox && (
          <a class="align-end" href={getTaskHref(wait.top)}>
            Open the task
          </a>
        )}
      </div>
      <p class="muted">
        {[wait.person, ...(wait.chain ?? []), wait.skill].filter(Boolean).join(" → ")} ·{" "}
        <Timestamp value={wait.since} />
        {wait.dueAt && (
          <>
            {" "}
            · timeout <Timestamp value={wait.dueAt} />
          </>
        )}
      </p>
      <p class="prose">{escapeInvisible(getWaitText(wait))}</p>
      {wait.digest && <FileDownloads value={wait.arguments} taskId={wait.taskId} />}
      {wait.digest && <CodeBlock value={wait.arguments} fullHeight />}
      {wait.policy && (
        <>
          <PolicySummary policy={wait.policy} isPending={!closedLabel} />
          <DecisionList decisions={decisions} />
        </>
      )}
      <fieldset ref={controlsRef} disabled={Boolean(closedLabel)}>
        {wait.digest ? (
          <ApprovalControls {...{ wait, isPending, error }} isOpen={!closedLabel} onDecide={sendDecision}>
            {cancelButton}
          </ApprovalControls>
        ) : wait.abridged ? (
          <a href={getTaskHref(wait.taskId)}>Review the arguments</a>
        ) : wait.mayAnswer ? (
          <SchemaForm
            schema={wait.answerSchema ?? STRING_SCHEMA}
            draftKey={getWaitKey(wait)}
            submitLabel="Answer"
            onSubmit={(value) => sendAnswer(wait, value).then(() => recordResponse("Answered"))}
          >
            {cancelButton}
          </SchemaForm>
        ) : (
          <p class="muted">Only the caller of the root task or an approver can answer this.</p>
        )}
      </fieldset>
      <ErrorAlert error={error ?? cancelAction.error} />
      {hasRequestedCancel && <CanceledTreeStatus taskId={wait.top} />}
    </article>
  );
}

/** A cancellation is only a request, so this follows the task until it has ended. */
function CanceledTreeStatus({ taskId }) {
  const { data, error } = usePolling(encodePath`console/tasks/${taskId}`, ({ hops }) => (isOpen(hops[0]) ? 1000 : 0));
  if (!data) return <Loading error={error} />;
  const task = { ...data.hops[0], isStale: Boolean(error) };
  return (
    <div class="stack compact" role="note" aria-label="Cancellation">
      <p class="row">
        <span class="mono">{getTaskName(task)}</span>
        <StatusBadge task={task} />
      </p>
      <CancelingNotice task={task} />
    </div>
  );
}
