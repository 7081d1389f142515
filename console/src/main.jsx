import { render } from "preact";
import { useEffect, useErrorBoundary, useRef, useState } from "preact/hooks";
import { AgentPage } from "./agent.jsx";
import { clearDrafts } from "./drafts.js";
import { refreshData, useEvent, usePolling, useRoute } from "./hooks.js";
import { InboxPage, formatInboxCount } from "./inbox.jsx";
import { installInputGuards } from "./input-guard.js";
import { NetworkPage } from "./network.jsx";
import { SignIn, useSession } from "./session.jsx";
import { TaskListPage, TaskPage } from "./tasks.jsx";
import { EmptyState, Loading, StaleAlert } from "./components.jsx";
import { registerSkillTools } from "./webmcp.js";

function App() {
  const route = useRoute();
  const session = useSession(route.parts[0] === "sign-in" && route.parts[1]);
  return (
    session &&
    (session.user ? <Console key={session.user.name} {...route} {...session} /> : <SignIn session={session} />)
  );
}

function Console({ parts: [section, id, skill], query, user, signOut }) {
  const directory = usePolling("console/agents", () => 3000);
  const inbox = usePolling("console/inbox", () => 3000);
  const mainRef = useRef();
  const pendingCount = formatInboxCount(inbox);
  const sectionTitle = { tasks: "Tasks", inbox: "Inbox" }[section] ?? "Network";

  useEffect(
    () =>
      void (document.title = `${pendingCount && `(${pendingCount}) `}${section === "agents" ? id : sectionTitle} · Depute`),
  );
  useEffect(() => {
    scrollTo(0, 0);
    mainRef.current.focus({ preventScroll: true });
    if (section === "inbox" && inbox.data) refreshData();
  }, [section, id]);
  useEffect(() => {
    const controller = new AbortController();
    if (directory.data)
      registerSkillTools(controller.signal).catch((error) => controller.signal.aborted || console.warn(error));
    return () => controller.abort();
  }, [directory.data?.revision]);
  useEffect(() => clearDrafts, []); // the next user must not see them
  useEvent("keydown", (event) => {
    const searchInput = document.querySelector("#skill-search, #task-search");
    if (event.key !== "/" || !searchInput || event.target.matches("input, textarea, select")) return;
    event.preventDefault();
    searchInput.focus();
  });

  function renderPage({ agents }) {
    if (section === "agents")
      return <AgentPage agent={agents.find((agent) => agent.name === id)} name={id} {...{ skill, query, user }} />;
    if (section === "tasks")
      return id ? <TaskPage {...{ id, query, user }} /> : <TaskListPage {...{ agents, query }} />;
    if (section === "inbox") return <InboxPage {...{ inbox, user }} />;
    return <NetworkPage {...{ agents, query }} />;
  }
  const renderNavLink = (href, name, suffix) => (
    <a href={href} aria-current={name === sectionTitle ? "page" : undefined}>
      {name}
      {suffix}
    </a>
  );
  return (
    <>
      <header class="top-bar">
        <a class="brand" href="#/">
          <img src="console/static/icon.svg" alt="" width="22" height="22" />
          Depute
        </a>
        <nav aria-label="Main">
          {renderNavLink("#/", "Network")}
          {renderNavLink("#/tasks", "Tasks")}
          {renderNavLink("#/inbox", "Inbox", pendingCount && <span class="count-badge">{pendingCount}</span>)}
        </nav>
        <div class="row nowrap align-end">
          <small>
            {user.name}
            <span class="desktop-only">{user.approver && " · approver"}</span>
          </small>
          <ThemeSelect />
          <button class="small" onClick={signOut}>
            {user.kind === "anonymous" ? "Sign in" : "Sign out"}
          </button>
        </div>
      </header>
      <main class="stack" ref={mainRef} tabIndex={-1}>
        {directory.data && section !== "inbox" && section !== "tasks" && <StaleAlert error={directory.error} />}
        <ErrorBoundary key={`${section}/${id}`}>
          {directory.data ? renderPage(directory.data) : <Loading error={directory.error} />}
        </ErrorBoundary>
      </main>
    </>
  );
}

/** Limits a rendering error, such as one from a malformed agent card, to the current page. */
function ErrorBoundary({ children }) {
  const [error] = useErrorBoundary((error) => console.error(error));
  return error ? (
    <EmptyState title="This page cannot be shown">
      {error.message} The <code>depute</code> command shows the same data.
    </EmptyState>
  ) : (
    children
  );
}

const THEME_STORAGE_KEY = "depute.theme";
const applyTheme = () => (document.documentElement.style.colorScheme = localStorage.getItem(THEME_STORAGE_KEY) ?? "");

function ThemeSelect() {
  const [theme, setTheme] = useState(localStorage.getItem(THEME_STORAGE_KEY) ?? "");
  function selectTheme({ target: { value } }) {
    localStorage.setItem(THEME_STORAGE_KEY, value);
    setTheme(value);
    applyTheme();
  }
  return (
    <select class="small" aria-label="Theme" value={theme} onInput={selectTheme}>
      <option value="">Auto</option>
      <option value="light">Light</option>
      <option value="dark">Dark</option>
    </select>
  );
}

applyTheme();
installInputGuards();
render(
  JSON.rawJSON ? (
    <App />
  ) : (
    <EmptyState title="This browser is too old">
      It would round large numbers. Update it, or use the depute command.
    </EmptyState>
  ),
  document.body,
);
