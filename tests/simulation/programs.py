"""Generates a skill's body from a seed, as a tree that `interpreter` executes."""

import random
from typing import NamedTuple

STEP_STYLES = ("arguments", "closure", "mutable_closure", "partial", "method", "default", "sync")
UNANSWERED_QUESTION = "Anyone?"
_SECONDS = (0.002, 0.01, 0.03, 0.1, 0.1, 0.4, 3.0)
_LEAF_WEIGHTS = {
    "step": 8,
    "identical_step": 4,
    "closure_loop": 2,
    "mutating_steps": 2,
    "failing_step": 2,
    "retried_step": 1,
    "delegation": 3,
    "question": 2,
    "state_change": 3,
    "state_round_trip": 1,
    "store_round_trip": 1,
    "sleep": 4,
    "map": 2,
    "timer": 4,
    "timed_question": 1,
    "signals": 2,
    "sleeping_delegation": 1,
    "journaled_values": 1,
    "step_with_retry_policy": 2,
    "delegation_with_retry_policy": 1,
    "named_step": 1,
    "patch": 1,
}
_COMPOSITES = ("sequence", "sequence", "loop", "gather", "task_group", "as_completed", "semaphore", "nested_step")
_RACES = ("timeout", "wait_for", "wait_first", "wait_timeout", "cancel_losers", "worker_pool")


class Node(NamedTuple):
    kind: str
    variant: int
    seconds: float
    children: tuple


class Program(NamedTuple):
    root: Node
    is_racy: bool
    """Its result depends on timing: exceptions cancel sibling branches, and arguments depend on completion order."""
    is_evictable: bool
    may_block: bool = False
    """It is not deterministic, so a replay may block it. No generated program sets this."""
    fails: bool = False
    """The skill raises an error at its end, so its compensations run."""
    cancel_at: float | None = None
    """The virtual time at which the user cancels the task."""


def generate_program(seed):
    generator = random.Random(seed)
    is_racy = generator.random() < 0.6

    def generate_node(leaf_count):
        variant, seconds = generator.randrange(420), generator.choice(_SECONDS) * generator.uniform(0.8, 1.2)
        if leaf_count == 1 and generator.random() < 0.8:
            return Node(generator.choices([*_LEAF_WEIGHTS], [*_LEAF_WEIGHTS.values()])[0], variant, seconds, ())
        kind = generator.choice(_COMPOSITES + _RACES if is_racy else _COMPOSITES)
        if kind == "loop":
            return Node("sequence", variant, seconds, (generate_node(max(leaf_count // 2, 1)),) * 2)
        sizes = [1] * min(leaf_count, generator.randint(2, 3))
        for _ in range(leaf_count - len(sizes)):
            sizes[generator.randrange(len(sizes))] += 1
        return Node(kind, variant, seconds, tuple(map(generate_node, sizes)))

    program = Program(generate_node(generator.choice((2, 2, 3, 3, 4, 5))), is_racy, generator.random() < 0.3)
    return _add_reservations(program, generator) if generator.random() < 0.25 else program


def _add_reservations(program, generator):
    """Put the program between two reservations that have compensations, and choose how the task ends."""
    first, last = (Node("reservation", generator.randrange(420), 0, ()) for _ in range(2))
    root = Node(generator.choice(("sequence", "sequence", "gather")), 1, 0, (first, program.root, last))
    ending = generator.choice(("return", "fail", "fail", "cancel", "cancel", "cancel"))
    cancel_at = generator.choice(_SECONDS) * generator.uniform(0.5, 3) if ending == "cancel" else None
    return program._replace(root=root, fails=ending == "fail", cancel_at=cancel_at)


def scale_duration(node):
    """Two thirds of the durable waits are long enough for an eviction."""
    return node.seconds + (1.5 if node.variant % 3 else 0)


def format_node(node, indent=""):
    line = f"{indent}{node.kind} variant={node.variant} seconds={node.seconds:.3f}"
    return "\n".join([line, *(format_node(child, indent + "  ") for child in node.children)])
