// The filters of the task list. The URL's query holds them, under the names of the inputs.
import { useEffect, useRef, useState } from "preact/hooks";
import { STATE_BADGES } from "./components.jsx";

const TYPING_DELAY_MS = 250;
const CONDITION_LABELS = { unknown: "Outcome unknown", blocked: "Blocked" };
const SECONDARY_FILTERS = ["skill", "caller", "key", "since", "until"];
export const FILTER_NAMES = ["search", "agent", "state", ...SECONDARY_FILTERS];

/** A descendant can be blocked, or have an unknown outcome, while its root does not. */
const isCondition = (state) => Object.hasOwn(CONDITION_LABELS, state ?? "");

/** The local midnight `dayOffset` days after `date`. The broker reports any other text as invalid. */
function getDayStart(date, dayOffset) {
  const time = new Date(`${date}T00:00`);
  time.setDate(time.getDate() + dayOffset);
  return time.toJSON() ?? date;
}

/** The query of `console/tasks` for the page's `query`. */
export const buildSearchQuery = ({ search, agent, state, skill, caller, key, since, until, delegated }) => ({
  ...{ search, agent, skill, caller, key },
  status: state && !isCondition(state) && `TASK_STATE_${state.toUpperCase().replace("-", "_")}`,
  since: since && getDayStart(since, 0),
  until: until && getDayStart(until, 1),
  unknownOnly: state === "unknown",
  blockedOnly: state === "blocked",
  rootsOnly: !delegated && !isCondition(state),
});

/** Reports its text once the user pauses, and follows `value` when that changes for another reason, such as Back. */
function DebouncedInput({ value = "", onChange, ...inputProps }) {
  const [text, setText] = useState(value);
  const reportedText = useRef(value);
  useEffect(() => void (value === reportedText.current || setText((reportedText.current = value))), [value]);
  const reportText = useRef();
  reportText.current = () => text === reportedText.current || onChange((reportedText.current = text));
  useEffect(() => {
    const timer = setTimeout(() => reportText.current(), TYPING_DELAY_MS);
    return () => clearTimeout(timer);
  }, [text]);
  return <input {...inputProps} autocomplete="off" value={text} onInput={(event) => setText(event.target.value)} />;
}

export function TaskFilters({ agents, query, onChange }) {
  const hasSecondaryFilter = SECONDARY_FILTERS.some((name) => query[name]);
  const [isExpanded, setIsExpanded] = useState(hasSecondaryFilter);
  useEffect(() => void (hasSecondaryFilter && setIsExpanded(true)), [hasSecondaryFilter]);
  const bindInput = (name) => ({ value: query[name], onChange: (text) => onChange({ [name]: text }) });
  const bindSelect = (name) => ({
    value: query[name] ?? "",
    onInput: (event) => onChange({ [name]: event.target.value }),
  });
  const renderField = (name, label, inputProps) => (
    <label class="field">
      {label}
      <DebouncedInput {...bindInput(name)} {...inputProps} />
    </label>
  );
  const agentNames = new Set([...agents.map(({ name }) => name), query.agent].filter(Boolean));
  return (
    <div class="stack compact" role="search">
      <div class="row filters">
        <DebouncedInput
          id="task-search"
          type="search"
          aria-label="Search tasks"
          placeholder="Search arguments, keys and ids"
          maxLength={500}
          {...bindInput("search")}
        />
        <select aria-label="Agent" {...bindSelect("agent")}>
          <option value="">All agents</option>
          {[...agentNames].map((name) => (
            <option value={name}>{name}</option>
          ))}
        </select>
        <select aria-label="State" {...bindSelect("state")}>
          <option value="">All states</option>
          {Object.entries(STATE_BADGES).map(([key, { label }]) => (
            <option value={key}>{label}</option>
          ))}
          {Object.entries(CONDITION_LABELS).map(([key, label]) => (
            <option value={key}>{label}</option>
          ))}
        </select>
        <label class="row nowrap checkbox">
          <input
            type="checkbox"
            checked={Boolean(query.delegated) || isCondition(query.state)}
            disabled={isCondition(query.state)}
            onInput={(event) => onChange({ delegated: event.target.checked && "1" })}
          />
          Delegated tasks
        </label>
      </div>
      <details open={isExpanded} onToggle={(event) => setIsExpanded(event.target.open)}>
        <summary>More filters</summary>
        <div class="secondary-filters">
          {renderField("skill", "Skill", { placeholder: "agent.skill" })}
          {renderField("caller", "Caller", { placeholder: "A person or an agent" })}
          {renderField("key", "Idempotency key")}
          {renderField("since", "Updated from", { type: "date", max: "9999-12-30" })}
          {renderField("until", "Updated through", { type: "date", max: "9999-12-30" })}
        </div>
      </details>
    </div>
  );
}
