import { useEffect, useState } from "preact/hooks";
import { encodePath, requestJson, startTask } from "./api.js";
import { useDraft } from "./drafts.js";
import { appendQuery, useAction, usePolling } from "./hooks.js";
import { toNumber } from "./json.js";
import {
  Badge,
  EmptyState,
  ErrorAlert,
  HealthBadge,
  Loading,
  StaleAlert,
  UnavailableAgents,
  formatCount,
  getSkillHref,
  getTaskHref,
  loadLazily,
} from "./components.jsx";

const DelegationGraph = loadLazily(() => import("./graph.jsx"));

export function NetworkPage({ agents, query }) {
  const { data, error } = usePolling("console/edges", () => 10_000);
  const downAgents = agents.filter((agent) => !agent.up).map((agent) => agent.name);
  const skillCount = agents.flatMap((agent) => agent.skills).length;
  if (!agents.length) {
    return (
      <EmptyState title="No agents are registered">
        Start one with <code>depute serve FILE --broker URL</code>, or register an external one with{" "}
        <code>depute register URL</code>.
      </EmptyState>
    );
  }
  return (
    <>
      <header>
        <h1>Network</h1>
        <p class="muted">
          {formatCount(agents.length, "agent")}, {formatCount(skillCount, "skill")},{" "}
          {downAgents.length ? `${downAgents.length} down` : "all up"}
        </p>
      </header>
      <div class="columns">
        <div class="stack">
          <SkillSearch initialText={query.need ?? ""} downAgents={downAgents} />
          <AskForm assistant={agents.find((agent) => agent.name === "assistant")} />
        </div>
        <section class="panel stack compact">
          <h2>Calls in retained tasks</h2>
          {data && <StaleAlert error={error} />}
          {data && <UnavailableAgents errorsByAgent={data.gaps} />}
          {!data ? (
            <Loading error={error} />
          ) : data.edges.length ? (
            <DelegationGraph edges={data.edges} downAgents={downAgents} />
          ) : (
            data.complete &&
            !error && <EmptyState title="No calls to show">Open an agent below, and try one of its skills.</EmptyState>
          )}
        </section>
      </div>
      <h2>Agents</h2>
      <ul class="agents">
        {agents
          .toSorted((a, b) => a.up - b.up)
          .map((agent) => (
            <li class="panel stack compact" key={agent.name}>
              <div class="row">
                <h3>
                  <a href={encodePath`#/agents/${agent.name}`}>{agent.name}</a>
                </h3>
                {agent.outside && <Badge>External</Badge>}
                <span class="align-end">
                  <HealthBadge up={agent.up} />
                </span>
              </div>
              <p class="muted line-clamp">{agent.description}</p>
              <div class="chips">
                {agent.skills.slice(0, 8).map(({ skill }) => (
                  <a href={getSkillHref(`${agent.name}.${skill}`)}>{skill}</a>
                ))}
                {agent.skills.length > 8 && <small>and {agent.skills.length - 8} more</small>}
              </div>
            </li>
          ))}
      </ul>
    </>
  );
}

function SkillSearch({ initialText, downAgents }) {
  const [searchText, setSearchText] = useState(initialText);
  const [{ matches, error }, setResult] = useState({});
  useEffect(() => {
    if (!searchText.trim()) return setResult({});
    const controller = new AbortController();
    const showResult = (result) => controller.signal.aborted || setResult(result);
    const timer = setTimeout(
      () =>
        requestJson("console/search", { text: searchText }, controller).then(showResult, (error) =>
          showResult({ error }),
        ),
      150,
    );
    return () => (clearTimeout(timer), controller.abort());
  }, [searchText]);
  const fittingMatches = matches?.filter((match) => match.fits);
  function updateSearchText({ target: { value } }) {
    setSearchText(value);
    history.replaceState(null, "", appendQuery("#/", { need: value }));
  }
  return (
    <section class="panel stack compact" role="search">
      <h2>
        <label for="skill-search">Find a skill</label>
      </h2>
      <input
        id="skill-search"
        type="search"
        placeholder="Example: convert money"
        autocomplete="off"
        value={searchText}
        onInput={updateSearchText}
      />
      <ErrorAlert error={error} />
      {fittingMatches?.every((match) => downAgents.includes(match.agent)) && (
        <p class="muted" role="status">
          {fittingMatches.length
            ? "Only skills of agents that are down match."
            : "No skill matches. Try a different query."}
        </p>
      )}
      {matches?.length > 0 && (
        <ol class="divided-list">
          {matches.map(({ agent, skill, score, fits, why }) => (
            <li>
              <div class="row">
                <a class="mono" href={getSkillHref(`${agent}.${skill}`)}>
                  {agent}.{skill}
                </a>
                {fits && <Badge variant="success">Match</Badge>}
                {downAgents.includes(agent) && <HealthBadge up={false} />}
                <small class="align-end">{toNumber(score).toFixed(2)}</small>
              </div>
              <small>{why}</small>
            </li>
          ))}
        </ol>
      )}
    </section>
  );
}

function AskForm({ assistant }) {
  const { runAction, isPending, error } = useAction();
  const [message, setMessage] = useDraft("ask", "");
  function submitRequest(event) {
    event.preventDefault();
    runAction(async () => {
      if (!message.trim()) throw new Error("Enter a request.");
      const taskId = await startTask({ agent: "assistant", skill: "ask" }, { message });
      setMessage("");
      location.hash = getTaskHref(taskId);
    });
  }
  return (
    <form class="panel stack compact" onSubmit={submitRequest}>
      <h2>
        <label for="request">Ask the network</label>
      </h2>
      {assistant ? (
        <>
          <div class="row nowrap">
            <input
              id="request"
              required
              autocomplete="off"
              placeholder="What time is it in Tokyo?"
              value={message}
              onInput={(event) => setMessage(event.target.value)}
            />
            <button class="primary" aria-disabled={isPending}>
              Ask
            </button>
          </div>
          <small>The assistant selects the skills. Their approval requirements still apply.</small>
        </>
      ) : (
        <p class="muted">
          This network has no assistant. Add the bundled one with{" "}
          <code>depute serve --demo assistant --broker URL</code>, or use <code>depute ask TEXT</code>.
        </p>
      )}
      <ErrorAlert error={error} />
    </form>
  );
}
