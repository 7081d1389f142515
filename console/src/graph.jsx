import { Graph, layout } from "@dagrejs/dagre";
import { useMemo } from "preact/hooks";
import { encodePath } from "./api.js";
import { formatCount, getCallerName } from "./components.jsx";

const MAX_EDGES = 60;
const NODE_HEIGHT = 32;

function computeLayout(edges) {
  const graph = new Graph().setGraph({ rankdir: "LR", nodesep: 12, ranksep: 70, marginx: 4, marginy: 4 });
  for (const { caller, agent, calls } of edges) {
    for (const id of [caller, `agent:${agent}`])
      graph.setNode(id, { width: 32 + 8 * getCallerName(id).length, height: NODE_HEIGHT });
    graph.setEdge(caller, `agent:${agent}`, { calls, width: 16, height: 12, labelpos: "c" });
  }
  layout(graph);
  return graph;
}

function buildCurvePath([first, ...rest]) {
  const segments = rest.map((to, index) => {
    const from = rest[index - 1] ?? first;
    const middleX = (from.x + to.x) / 2;
    return `C${middleX},${from.y} ${middleX},${to.y} ${to.x},${to.y}`;
  });
  return `M${first.x},${first.y}${segments.join("")}`;
}

/** A loop from `node` to its label at `labelY`. The layout's own points for a self-call do not touch the node. */
function buildLoopPath({ x, y }, labelY) {
  const borderY = y + (Math.sign(labelY - y) * NODE_HEIGHT) / 2;
  const controlY = borderY + ((labelY - borderY) * 4) / 3;
  return `M${x + 16},${borderY}C${x + 24},${controlY} ${x - 24},${controlY} ${x - 16},${borderY}`;
}

export default function DelegationGraph({ edges, downAgents }) {
  const graph = useMemo(() => computeLayout(edges.slice(0, MAX_EDGES)), [JSON.stringify(edges)]);
  const { width, height } = graph.graph();
  return (
    <>
      <div class="graph" tabIndex={0}>
        <svg
          width={width}
          viewBox={`0 0 ${width} ${height}`}
          style={{ minWidth: `${0.65 * width}px` }}
          role="group"
          aria-label="Delegation graph"
        >
          <marker id="arrowhead" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="6" markerHeight="6" orient="auto">
            <path d="M0,0L8,4L0,8z" />
          </marker>
          {graph.edges().map(({ v, w }) => {
            const { points, calls, x, y } = graph.edge(v, w);
            const [from, to] = [graph.node(v), graph.node(w)];
            const pathPoints =
              from.x < to.x
                ? [
                    { x: from.x + from.width / 2, y: from.y },
                    ...points.slice(1, -1),
                    { x: to.x - to.width / 2, y: to.y },
                  ]
                : points;
            return (
              <g class="edge">
                <title>{`${getCallerName(v)} to ${getCallerName(w)}: ${formatCount(calls, "call")}`}</title>
                <path d={v === w ? buildLoopPath(from, y) : buildCurvePath(pathPoints)} marker-end="url(#arrowhead)" />
                <text x={v === w ? from.x : x} y={y}>
                  {calls}
                </text>
              </g>
            );
          })}
          {graph.nodes().map((id) => {
            const { x, y, width } = graph.node(id);
            const isAgent = id.startsWith("agent:");
            const shape = (
              <>
                <rect
                  x={x - width / 2}
                  y={y - NODE_HEIGHT / 2}
                  width={width}
                  height={NODE_HEIGHT}
                  rx={isAgent ? 7 : 16}
                />
                <text x={x} y={y}>
                  {getCallerName(id)}
                </text>
              </>
            );
            return isAgent ? (
              <a
                class={downAgents.includes(getCallerName(id)) ? "node down" : "node"}
                href={encodePath`#/agents/${getCallerName(id)}`}
              >
                {shape}
              </a>
            ) : (
              <g class="node user">{shape}</g>
            );
          })}
        </svg>
      </div>
      {edges.length > MAX_EDGES && (
        <small>
          The {MAX_EDGES} most frequent of {edges.length} edges.
        </small>
      )}
    </>
  );
}
