import { useLayoutEffect } from "preact/hooks";
import { appendQuery, useEvent, usePolling } from "./hooks.js";
import { FILTER_NAMES, TaskFilters, buildSearchQuery } from "./task-filters.jsx";
import { TaskTable } from "./task-table.jsx";
import { TaskTree } from "./tree.jsx";
import {
  EmptyState,
  Loading,
  StaleAlert,
  UnavailableAgents,
  formatCount,
  formatTotal,
  getTaskHref,
} from "./components.jsx";

/** Keeps the scroll position in the history entry. The browser would restore it before the rows have loaded. */
function useScrollRestoration(url, isLoaded) {
  const { hash } = location;
  const savePosition = () => isLoaded && location.hash === hash && history.replaceState({ scrollY }, "");
  useEvent("scrollend", savePosition);
  useEvent("click", savePosition); // a click on a link can precede `scrollend`
  useLayoutEffect(() => void (isLoaded && scrollTo(0, history.state?.scrollY ?? 0)), [url, isLoaded]);
}

export function TaskListPage({ agents, query: { page, ...filters } }) {
  const searchQuery = buildSearchQuery(filters);
  const isFiltered = FILTER_NAMES.some((name) => filters[name]);
  const url = appendQuery("console/tasks", { ...searchQuery, pageToken: page });
  const { data, error } = usePolling(url, () => 3000);
  const unrestricted = usePolling(
    data && searchQuery.rootsOnly && (isFiltered || !data.total)
      ? appendQuery("console/tasks", { ...searchQuery, rootsOnly: false, pageSize: 1 })
      : null,
    () => 10_000,
  ).data;
  const hiddenCount = unrestricted && data ? unrestricted.total - data.total : 0;
  useScrollRestoration(url, Boolean(data));
  const getHref = (overrides) => appendQuery("#/tasks", { ...filters, ...overrides });
  const noun = searchQuery.rootsOnly ? "root task" : "task";
  return (
    <>
      <header class="row">
        <h1>Tasks</h1>
        <span class="muted" role="status">
          {data && `${formatTotal(data, noun)}${data.complete && !error ? "" : " known"}`}
        </span>
        {(hiddenCount > 0 || unrestricted?.exceedsTotal) && (
          <a href={getHref({ delegated: "1" })}>
            Include{" "}
            {unrestricted.exceedsTotal || data?.exceedsTotal
              ? "delegated tasks"
              : formatCount(hiddenCount, "delegated task")}
          </a>
        )}
        {isFiltered && (
          <a class="align-end" href="#/tasks">
            Clear the filters
          </a>
        )}
      </header>
      <TaskFilters agents={agents} query={filters} onChange={(changes) => location.replace(getHref(changes))} />
      {data ? (
        <>
          <StaleAlert error={error} />
          <UnavailableAgents errorsByAgent={data.gaps} />
          {data.tasks.length > 0 ? (
            <TaskTable tasks={data.tasks} gapKinds={data.gapKinds} isStale={Boolean(error)} />
          ) : (
            <EmptyList isComplete={data.complete && !error} {...{ isFiltered, page, noun }} />
          )}
        </>
      ) : (
        <Loading error={error} />
      )}
      <nav class="row" aria-label="Pages">
        {page && (
          <a class="button" href={getHref()}>
            Newest
          </a>
        )}
        {data?.previous && (
          <a class="button" href={getHref({ page: data.previous })}>
            Newer
          </a>
        )}
        {data?.next && (
          <a class="button align-end" href={getHref({ page: data.next })}>
            Older
          </a>
        )}
      </nav>
    </>
  );
}

function EmptyList({ isComplete, isFiltered, page, noun }) {
  if (!isComplete) return <EmptyState title={`No ${noun} was found`}>Some tasks could not be read.</EmptyState>;
  if (page) return <EmptyState title="This page has no tasks" />;
  if (isFiltered)
    return <EmptyState title={`No ${noun} matches`}>Tasks are listed until their retention period expires.</EmptyState>;
  return (
    <EmptyState title={`No ${noun}s`}>
      Select a skill in the <a href="#/">network</a> and try it.
    </EmptyState>
  );
}

export const TaskPage = ({ id, query, user }) => (
  <TaskTree
    id={id}
    selectedId={query.hop}
    user={user}
    getHref={(taskId) => appendQuery(getTaskHref(id), { hop: taskId })}
    isPage
  />
);
