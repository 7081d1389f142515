// Cancel, Retry and Clear, and the dialog that confirms them.
import { createPortal } from "preact";
import { useId, useLayoutEffect, useRef, useState } from "preact/hooks";
import { encodePath, isOpen, postTaskAction } from "./api.js";
import { refreshData, useAction, usePolling } from "./hooks.js";
import { usePointerGuard } from "./input-guard.js";
import { escapeInvisible } from "./json.js";
import { EffectList } from "./task-outcome.jsx";
import { ErrorAlert, Loading, formatCount, getTaskHref, getTaskName, hasUnknownOutcome } from "./components.jsx";

function ConfirmDialog({ title, confirmLabel, onConfirm, onClose, children }) {
  const dialogRef = useRef();
  const titleId = useId();
  useLayoutEffect(() => dialogRef.current.showModal(), []);
  return (
    <dialog ref={dialogRef} class="panel" aria-labelledby={titleId} onClose={onClose}>
      <div class="stack">
        <h2 id={titleId}>{title}</h2>
        {children}
        <div class="row" ref={usePointerGuard()}>
          {/* It has the focus, so that a repeated Enter confirms nothing. */}
          <button autofocus onClick={() => dialogRef.current.close()}>
            Go back
          </button>
          <button class="primary" onClick={() => (dialogRef.current.close(), onConfirm())}>
            {confirmLabel}
          </button>
        </div>
      </div>
    </dialog>
  );
}

/** The dialog is rendered in the body, because the button's form or fieldset may be disabled while it is open. */
function ConfirmedButton({ label, isPending, ...dialogProps }) {
  const [isConfirming, setIsConfirming] = useState(false);
  return (
    <>
      <button type="button" aria-disabled={isPending} onClick={() => isPending || setIsConfirming(true)}>
        {label}
      </button>
      {isConfirming &&
        createPortal(<ConfirmDialog {...dialogProps} onClose={() => setIsConfirming(false)} />, document.body)}
    </>
  );
}

export const CancelButton = ({ taskId, isPending, onConfirm }) => (
  <ConfirmedButton
    label="Cancel the task"
    title="Cancel this task and its descendants?"
    confirmLabel="Yes, cancel"
    {...{ isPending, onConfirm }}
  >
    <CancellationScope taskId={taskId} />
  </ConfirmedButton>
);

/** Reads the tree, because a card in the inbox shows only one of the tasks that a cancellation stops. */
function CancellationScope({ taskId }) {
  const { data, error } = usePolling(encodePath`console/tasks/${taskId}`);
  if (!data) return <Loading error={error} />;
  const [root, ...descendants] = data.hops;
  const openCount = descendants.filter((task) => !task.gap && isOpen(task)).length;
  const unreadableCount = descendants.filter((task) => task.gap).length;
  const effects = descendants
    .filter((task) => task.state === "completed" && task.effect !== "pure")
    .map((task) => ({ taskId: task.id, skill: getTaskName(task), outcome: "completed" }));
  return (
    <>
      <p>
        This stops <span class="mono">{getTaskName(root)}</span>
        {openCount > 0 && ` and ${formatCount(openCount, "open descendant")}`}.
        {unreadableCount > 0 && ` ${formatCount(unreadableCount, "descendant")} cannot be read.`} A canceled task cannot
        be retried, and only a compensation undoes an effect.
      </p>
      <EffectList effects={effects} />
    </>
  );
}

/** The id of the task that Retry resumes, if `user` may request that. The agent makes the binding check. */
function getRetryTargetId(task, user) {
  const isOwnTree = [task.caller, `person:${task.person}`].includes(user.id);
  if (isOpen(task))
    return task.blocked && (user.approver || (isOwnTree && !task.blocked.restored)) && task.blocked.taskId;
  const isCompensated = task.compensations?.some((report) => report.taskId === task.id);
  const isRetryable = task.state === "failed" && !(task.parent || task.retriedAs || task.deleted || isCompensated);
  return isRetryable && (user.approver || (user.id === task.caller && !task.outcomeUnknown)) && task.id;
}

/** The buttons for what `user` may do with `task`, followed by the result of the last one. */
export function TaskActions({ task, user }) {
  const { runAction, isPending, error } = useAction();
  const [hasRetried, setHasRetried] = useState(false);
  const sendAction = (action) => runAction(() => postTaskAction(task.id, action).finally(refreshData));
  const retryTargetId = getRetryTargetId(task, user);
  const retryTask = (repeatUnknown) =>
    runAction(async () => {
      const { id } = await postTaskAction(retryTargetId, "retry", { repeatUnknown }).finally(refreshData);
      if (id === retryTargetId) setHasRetried(true);
      else location.hash = getTaskHref(id);
    });
  const name = getTaskName(task);
  const evidence = (
    <>
      {task.text && <p class="prose">{escapeInvisible(task.text)}</p>}
      <EffectList effects={task.effects} />
    </>
  );
  const retryButton =
    task.outcomeUnknown || task.blocked?.restored ? (
      <ConfirmedButton
        label="Retry"
        title={`Retry ${name}, and risk repeating an effect?`}
        confirmLabel="Yes, retry"
        isPending={isPending}
        onConfirm={() => retryTask(Boolean(task.outcomeUnknown))}
      >
        {evidence}
        <p>Retry only if you have checked that the effect did not happen. Otherwise it may happen twice.</p>
      </ConfirmedButton>
    ) : (
      <button aria-disabled={isPending} onClick={() => retryTask(false)}>
        Retry
      </button>
    );
  const mayCancel = isOpen(task) && (user.approver || (user.id === task.caller && !task.blocked?.restored));
  return (
    <>
      <span class="row align-end" ref={usePointerGuard()}>
        {retryTargetId && retryButton}
        {hasUnknownOutcome(task) && user.approver && (
          <ConfirmedButton
            label="Clear"
            title={`Clear the unknown outcome of ${name}?`}
            confirmLabel="Yes, clear"
            isPending={isPending}
            onConfirm={() => sendAction("clear")}
          >
            {evidence}
            <p>
              This records that you have checked what happened, and removes the task from the inbox. It runs nothing.
            </p>
          </ConfirmedButton>
        )}
        {mayCancel && !task.canceling && (
          <CancelButton taskId={task.id} isPending={isPending} onConfirm={() => sendAction("cancel")} />
        )}
      </span>
      {(error || (hasRetried && task.blocked)) && (
        <div class="full-width">
          {error ? (
            <ErrorAlert error={error} />
          ) : (
            <small>The retry was accepted. The last read shows the task as blocked.</small>
          )}
        </div>
      )}
    </>
  );
}
