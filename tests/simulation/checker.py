"""Interrupts one generated program at every commit, and compares each recovery with the uninterrupted run."""

from typing import NamedTuple

from simulation.programs import Program, format_node, generate_program
from simulation.world import World


class Divergence(NamedTuple):
    program: Program
    seed: int
    crash_point: str
    text: str

    def __str__(self):
        program = self.program
        heading = f"seed={self.seed} is_racy={program.is_racy} is_evictable={program.is_evictable}"
        heading += f" fails={program.fails} cancel_at={program.cancel_at}"
        return f"{heading}, {self.crash_point}: {self.text}\n{format_node(program.root, '  ')}"


class Report(NamedTuple):
    crash_point_count: int
    divergence: Divergence | None


def check_seed(seed):
    """Return the first divergence of the program with this `seed`, and how many crash points were checked."""
    return check_program(generate_program(seed), seed)


def check_program(program, seed):
    reference, count = World(program, seed).run(), 0
    if reference.divergences:
        return Report(count, Divergence(program, seed, "uninterrupted", reference.divergences[0]))
    for count, (crash_point, world) in enumerate(_iter_recoveries(program, seed, reference), 1):
        if not (program.is_racy or program.cancel_at or world.is_blocked):
            expected, actual = ((run.result, run.get_effects()) for run in (reference, world))
            if actual != expected:
                world.divergences.append(f"the result and effects are {actual}, and not {expected}")
        if world.divergences:
            return Report(count, Divergence(program, seed, crash_point, world.divergences[0]))
    return Report(count, None)


def _iter_recoveries(program, seed, reference):
    for index, snapshot in enumerate(reference.snapshots[1:]):
        recovery = World(program, f"{seed}/{index}", snapshot).run()
        yield f"crash after commit {index}", recovery
        if (seed + index) % 4 == 0 and recovery.snapshots:
            second_index = seed % len(recovery.snapshots)
            second_recovery = World(program, f"{seed}/{index}/2", recovery.snapshots[second_index]).run()
            yield f"crash after commit {index}, and before commit {second_index} of the recovery", second_recovery
    # A stop repeats the run from its start, which takes twice as long as a crash.
    for index in range(len(reference.snapshots) - 1) if seed % 4 == 0 else ():
        yield f"stop after commit {index}", World(program, seed, stop_index=index).run()
