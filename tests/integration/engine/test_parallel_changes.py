"""A restart never applies the change of an interrupted parallel step twice."""

import asyncio
import threading

from depute import Agent, Runtime
from depute.protocol.delegation import get_task_info
from support.servers import serve_agent
from support.waiting import wait_until

agent = Agent("batch", "Collects results.")
MODES = ("early", "late", "thread")
started_modes, saved_modes = set(), set()
restarted = threading.Event()


def mark_started(mode):
    started_modes.add(mode)


async def wait_for_restart():
    while not restarted.is_set():
        await asyncio.sleep(0.01)


async def wait_for_start(mode):
    while mode not in started_modes:
        await asyncio.sleep(0.01)


@agent.skill(effect="idempotent", approval=False, description="A test skill.")
async def collect(mode: str, runtime: Runtime) -> list[str]:
    results = []

    async def append_slowly() -> None:
        if mode == "early":
            results.append("slow")
        mark_started(mode)
        await wait_for_restart()
        if mode == "late":
            results.append("slow")

    def append_in_thread() -> None:
        results.append("slow")
        mark_started(mode)
        restarted.wait(30)

    async def append_quickly() -> None:
        await wait_for_start(mode)
        results.append("quick")

    async def run_quick_branch():
        await runtime.step(append_quickly)
        saved_modes.add(mode)

    await asyncio.gather(run_quick_branch(), runtime.step(append_in_thread if mode == "thread" else append_slowly))
    return results


def test_an_interrupted_step_runs_again_only_if_no_entry_holds_its_change(tmp_path, connect):
    with serve_agent(agent, tmp_path, drain=0.01) as server:
        task_ids = {mode: connect(server).start("collect", {"mode": mode}).id for mode in MODES}
        wait_until(lambda: saved_modes == set(MODES))
    restarted.set()
    with serve_agent(agent, tmp_path) as server:
        handles = {mode: connect(server).attach(task_id) for mode, task_id in task_ids.items()}
        assert handles.pop("late").wait() == ["quick", "slow"]
        for handle in handles.values():
            wait_until(lambda handle=handle: get_task_info(handle.refresh()).blocked)
            assert "could apply that change twice" in get_task_info(handle.task).blocked.reason
            assert handle.cancel().status.state.label == "canceled"
