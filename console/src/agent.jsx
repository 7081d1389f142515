// The agent page: its skills, their schemas, and a form to run each.
import { useEffect, useRef, useState } from "preact/hooks";
import { encodePath, startTask } from "./api.js";
import { getDraft } from "./drafts.js";
import { buildFields } from "./fields.js";
import { appendQuery, usePolling } from "./hooks.js";
import { ScheduleList } from "./schedules.jsx";
import { buildSnippets, quoteForShell, readSnippetArguments } from "./snippets.js";
import { TaskTree } from "./tree.jsx";
import {
  Badge,
  CodeBlock,
  EmptyState,
  HealthBadge,
  Loading,
  SchemaForm,
  Tabs,
  getSkillHref,
  getTaskHref,
} from "./components.jsx";

const TABS = { tool: "Tool", try: "Try it", code: "Code", formats: "Formats", card: "Raw card" };
const LANGUAGES = { cli: "Command line", python: "Python", curl: "curl" };
const FORMATS = {
  openai: "OpenAI",
  "openai-responses": "OpenAI Responses",
  anthropic: "Anthropic",
  gemini: "Gemini",
  mcp: "MCP",
};
const EFFECT_LABELS = {
  pure: "Pure: no side effects",
  idempotent: "Idempotent: safe to retry",
  consequential: "Consequential: starts at most once",
};
const APPROVAL_LABELS = { always: "Requires approval", depends: "May require approval" };

const getDraftKey = (tool) => `skill:${tool.name}`;
const getKeyOrDefault = (choices, key) => (Object.hasOwn(choices, key) ? key : Object.keys(choices)[0]);

export function AgentPage({ agent, name, skill, query, user }) {
  // The hash is in the URL so that a changed card is fetched again.
  const { data, error } = usePolling(encodePath`console/agents/${name}?card=${agent?.cardHash}`);
  if (!data || !agent) return <Loading error={error} />;
  const tool = skill ? data.skills.find((candidate) => candidate.skill === skill) : data.skills[0];
  const tab = getKeyOrDefault(TABS, query.tab);
  const getHref = (overrides) => appendQuery(getSkillHref(tool.name), { tab, ...overrides });
  return (
    <>
      <header>
        <div class="row">
          <h1>{name}</h1>
          <HealthBadge up={agent.up} />
          {agent.outside && <Badge>External</Badge>}
          <a class="align-end" href={appendQuery("#/tasks", { agent: name })}>
            View tasks
          </a>
        </div>
        <p class="muted">{agent.description}</p>
      </header>
      {user.approver && agent.up && !agent.outside && <ScheduleList agentName={name} />}
      <div class="sidebar">
        <nav aria-label="Skills">
          {data.skills.map((item) => (
            <a href={appendQuery(getSkillHref(item.name), { tab })} aria-current={item === tool ? "true" : undefined}>
              <span class="mono">{item.skill}</span> <small>{item.effect}</small>
            </a>
          ))}
        </nav>
        {tool ? (
          <div class="stack" key={tool.name}>
            <section class="panel stack">
              <div class="row">
                <h2 class="mono">{tool.name}</h2>
                <Badge variant={tool.effect === "pure" ? "success" : "info"}>{EFFECT_LABELS[tool.effect]}</Badge>
                {APPROVAL_LABELS[tool.approval] && <Badge variant="warning">{APPROVAL_LABELS[tool.approval]}</Badge>}
              </div>
              <Tabs label="Views" tabs={TABS} current={tab} getHref={(tab) => getHref({ tab })} />
              {tab === "tool" && <ToolDefinition tool={tool} />}
              {tab === "try" && (
                <SchemaForm
                  schema={tool.input_schema}
                  draftKey={getDraftKey(tool)}
                  submitLabel="Run"
                  onSubmit={async (values) => (location.hash = getHref({ task: await startTask(tool, values) }))}
                />
              )}
              {tab === "code" && (
                <FormatSelector
                  choices={LANGUAGES}
                  {...{ query, getHref }}
                  renderFormat={(language) => <Snippet {...{ tool, language, user }} />}
                />
              )}
              {tab === "formats" && (
                <FormatSelector
                  choices={FORMATS}
                  {...{ query, getHref }}
                  renderFormat={(key) => <CodeBlock value={tool.formats[key]} />}
                />
              )}
              {tab === "card" && <RawCard name={name} cardHash={agent.cardHash} />}
            </section>
            {tab === "try" && query.task && (
              <RunResult
                key={query.task}
                id={query.task}
                selectedId={query.hop}
                user={user}
                getHref={(taskId) => getHref({ task: query.task, hop: taskId })}
              />
            )}
          </div>
        ) : (
          <EmptyState title="Skill not found">
            {data.skills.length ? "Select a skill from the list." : "This agent's card lists no skills."}
          </EmptyState>
        )}
      </div>
    </>
  );
}

function Snippet({ tool, language, user }) {
  const [{ snippets, isFromForm, placeholders, error }, setState] = useState({});
  const isAnonymous = user.kind === "anonymous";
  useEffect(() => {
    readSnippetArguments(tool.input_schema, getDraft(getDraftKey(tool)))
      .then((result) => setState({ ...result, snippets: buildSnippets(tool, result.value, { isAnonymous }) }))
      .catch((error) => setState({ error: new Error(`Correct the input under Try it. ${error.message}`) }));
  }, [tool]);
  if (!snippets) return <Loading error={error} />;
  const scopeOptions = tool.scopes.map((scope) => ` --scope ${quoteForShell(scope)}`).join("");
  return (
    <>
      <CodeBlock text={snippets[language]} />
      {placeholders.length > 0 && (
        <p class="alert warning" role="note">
          The card has no example for {placeholders.join(", ")}, so the snippet has a placeholder that the agent may
          reject.
        </p>
      )}
      <small>
        {isFromForm ? "The snippet has the values that you entered" : "To use your own values, enter them"} under Try
        it. Each run starts a new task
        {APPROVAL_LABELS[tool.approval] ? ", which may wait for approval in the inbox." : "."}
      </small>
      {!isAnonymous && (
        <small>
          The snippet reads a token from <code>DEPUTE_TOKEN</code>. To get one, run{" "}
          <code>export DEPUTE_TOKEN="$(depute token NAME{scopeOptions})"</code> in the directory where the broker was
          started, or ask its operator.
        </small>
      )}
    </>
  );
}

/** Scrolls to `section`, and then to its `[data-outcome]` element when that appears, unless the user has acted since. */
function revealOutcome(section) {
  section.focus({ preventScroll: true });
  section.scrollIntoView();
  const controller = new AbortController();
  const observer = new MutationObserver(() => {
    const outcome = section.querySelector("[data-outcome]");
    if (!outcome) return;
    outcome.scrollIntoView({ block: "nearest" });
    stopObserving();
  });
  const stopObserving = () => (observer.disconnect(), controller.abort());
  observer.observe(section, { subtree: true, childList: true, attributeFilter: ["data-outcome"] });
  for (const type of ["wheel", "pointerdown", "keydown"])
    addEventListener(type, (event) => event.repeat || stopObserving(), { signal: controller.signal });
  return stopObserving;
}

function RunResult(props) {
  const sectionRef = useRef();
  useEffect(() => revealOutcome(sectionRef.current), []);
  return (
    <section class="stack run-result" ref={sectionRef} tabIndex={-1}>
      <div class="row">
        <h2>This run</h2>
        <a class="align-end" href={getTaskHref(props.id)}>
          Open as a page
        </a>
      </div>
      <TaskTree {...props} />
    </section>
  );
}

function FormatSelector({ choices, query, getHref, renderFormat }) {
  const current = getKeyOrDefault(choices, query.as);
  return (
    <>
      <Tabs variant="pills" label="Formats" tabs={choices} current={current} getHref={(key) => getHref({ as: key })} />
      {renderFormat(current)}
    </>
  );
}

function RawCard({ name, cardHash }) {
  const { data, error } = usePolling(encodePath`agents/${name}/.well-known/agent-card.json?card=${cardHash}`);
  return data ? <CodeBlock value={data} /> : <Loading error={error} />;
}

const ToolDefinition = ({ tool }) => (
  <>
    <p class="prose">{tool.description}</p>
    <h3>Arguments</h3>
    <FieldList field={buildFields(tool.input_schema)} />
    <h3>{tool.streams ? "Result (streamed chunks)" : "Result"}</h3>
    {tool.output_schema ? (
      <FieldList field={buildFields(tool.output_schema)} />
    ) : (
      <p class="muted">The card declares no output schema.</p>
    )}
    {tool.examples.length > 0 && (
      <>
        <h3>Examples</h3>
        <ul class="bullet-list">
          {tool.examples.map((example) => (
            <li>{example}</li>
          ))}
        </ul>
      </>
    )}
    <h3>Lint</h3>
    {tool.findings?.length ? (
      <ul class="divided-list">
        {tool.findings.map((finding) => (
          <li>
            <Badge variant="warning">{finding.code}</Badge> <code>{finding.field}</code> {finding.message}{" "}
            <small>{finding.fix}</small>
          </li>
        ))}
      </ul>
    ) : (
      <p class="muted">No findings.</p>
    )}
  </>
);

function FieldList({ field }) {
  if (!field.properties)
    return (
      <>
        <p class="mono type-name">{field.label}</p>
        {field.items?.properties && <FieldList field={field.items} />}
      </>
    );
  const entries = Object.entries(field.properties);
  if (!entries.length) return <p class="muted">None.</p>;
  return (
    <dl class="schema">
      {entries.map(([name, property]) => (
        <div>
          <dt>
            <b class="mono">{name}</b> <span class="mono type-name">{property.label}</span>{" "}
            <small>
              {property.defaultText ? `default ${property.defaultText}` : !property.isRequired && "optional"}
            </small>
          </dt>
          <dd>
            {property.description}
            {(property.items ?? property).properties && <FieldList field={property.items ?? property} />}
          </dd>
        </div>
      ))}
    </dl>
  );
}
