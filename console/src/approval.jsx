// An approval's policy, its decisions so far, and the controls that approve, edit and deny.
import { useId, useState } from "preact/hooks";
import { parseJsonOrText } from "./form-values.js";
import { escapeInvisible } from "./json.js";
import { Badge, Timestamp, formatCount } from "./components.jsx";

const EDIT_HINTS = { decrease: "may be lowered", increase: "may be raised", custom: "may be edited within limits" };

const formatValue = (value) => (typeof value === "string" ? value : JSON.stringify(value ?? null));
const getArgument = (values, path) => path.split(".").reduce((value, name) => value?.[name], values);

export function PolicySummary({ policy: { scopes, minApprovers = 1, allowRequester, approvedBy = [] }, isPending }) {
  return (
    <p role="note" aria-label="Policy">
      Needs {formatCount(minApprovers, "approver")}
      {scopes?.length > 0 && ` with the scope${scopes.length > 1 ? "s" : ""} ${scopes.join(" and ")}`}
      {allowRequester === false && ", not the requester"}.{" "}
      {isPending && (
        <strong>
          {approvedBy.length} of {minApprovers} so far{approvedBy.length > 0 && `: ${approvedBy.join(", ")}`}.
        </strong>
      )}
    </p>
  );
}

export const DecisionList = ({ decisions = [] }) =>
  decisions.length > 0 && (
    <ul class="divided-list" aria-label="Decisions">
      {decisions.map(({ granted, by, at, comment, edits = [], voided }) => (
        <li>
          <div class="row">
            <span>
              {granted ? "Approved" : "Denied"} by {escapeInvisible(by)}
            </span>
            {voided && <Badge>No longer counts</Badge>}
            <small>
              <Timestamp value={at} />
            </small>
          </div>
          {edits.map((edit) => (
            <p class="mono">{escapeInvisible(`${edit.field}: ${formatValue(edit.old)} → ${formatValue(edit.new)}`)}</p>
          ))}
          {comment && <p class="prose muted">“{escapeInvisible(comment)}”</p>}
        </li>
      ))}
    </ul>
  );

/** The nested object for `edits`, which are pairs of a dotted path and the text typed for it. A string stays one. */
function buildEditedArguments(values, edits) {
  const changes = Object.create(null);
  for (const [path, text] of edits) {
    const names = path.split(".");
    const parent = names.slice(0, -1).reduce((object, name) => (object[name] ??= Object.create(null)), changes);
    parent[names.at(-1)] = typeof getArgument(values, path) === "string" ? text : parseJsonOrText(text);
  }
  return changes;
}

function describeRestriction({ mayApprove, mayDeny, hasApproved, policy }) {
  if (!mayDeny)
    return policy?.scopes?.length
      ? `Only a person with the scope${policy.scopes.length > 1 ? "s" : ""} ${policy.scopes.join(" and ")} can decide this. Send one the link to the task.`
      : "Only an approver can decide this. Send one the link to the task.";
  if (!mayApprove) return "You requested this, so another person must approve it.";
  return hasApproved && "You have approved this. It needs another person.";
}

/** `onDecide` gets the action, and a function that returns the request's body or throws for an invalid edit. */
export function ApprovalControls({ wait, isOpen, isPending, error, onDecide, children }) {
  const [comment, setComment] = useState("");
  const [textsByPath, setTextsByPath] = useState({});
  const id = useId();
  const rules = Object.entries((wait.mayApprove && wait.policy?.editable) || {});
  const getOriginalText = (path) => formatValue(getArgument(wait.arguments, path));
  const edits = Object.entries(textsByPath).filter(
    ([path, text]) => rules.some(([editablePath]) => editablePath === path) && text !== getOriginalText(path),
  );
  const sendApproval = () =>
    onDecide("approve", () => ({
      comment: comment || undefined,
      arguments: edits.length ? buildEditedArguments(wait.arguments, edits) : undefined,
    }));
  const restriction = isOpen && describeRestriction(wait);
  return (
    <div class="stack compact">
      {rules.map(([path, rule], index) => (
        <div class="field edit-field" key={path}>
          <label for={`${id}-${index}`}>
            {path} <span class="muted">{EDIT_HINTS[rule] ?? "may be edited"}</span>
          </label>
          <textarea
            id={`${id}-${index}`}
            class="mono"
            rows={1}
            spellcheck={false}
            aria-invalid={error?.violations?.some(({ field }) => field === path)}
            value={Object.hasOwn(textsByPath, path) ? textsByPath[path] : getOriginalText(path)}
            onInput={(event) => setTextsByPath({ ...textsByPath, [path]: event.target.value })}
          />
        </div>
      ))}
      <div class="row">
        {wait.mayDeny ? (
          <>
            {/* It stays when disabled, so that Deny never moves to its position. */}
            <button
              class="primary"
              disabled={!wait.mayApprove || (wait.hasApproved && !edits.length)}
              aria-disabled={isPending}
              onClick={sendApproval}
            >
              {edits.length ? "Approve with edits" : "Approve"}
            </button>
            <button
              aria-disabled={isPending}
              onClick={() => onDecide("deny", () => ({ reason: comment || undefined }))}
            >
              Deny
            </button>
            <input
              class="comment-input"
              aria-label="Comment"
              placeholder="Comment (optional)"
              maxLength={2000}
              value={comment}
              onInput={(event) => setComment(event.target.value)}
            />
          </>
        ) : (
          <p class="muted">{restriction}</p>
        )}
        {children}
      </div>
      {wait.mayDeny && restriction && !edits.length && <small>{restriction}</small>}
      {isOpen && edits.length > 0 && wait.policy.approvedBy?.length > 0 && (
        <small>An edit voids the earlier approvals.</small>
      )}
    </div>
  );
}
