"""The `expenses` agent of commit 0fabd10 used plain delegations. The current one replays them with typed clients."""

import json
import shutil
import subprocess

import pytest

from depute import NeedsPerson
from depute.protocol.delegation import get_agent_name
from depute.testing import running
from support.paths import ROOT

pytestmark = [pytest.mark.system, pytest.mark.anyio]


async def test_a_claim_that_the_released_function_started_completes_without_a_repeated_call(tmp_path):
    agents_directory = shutil.copytree(ROOT / "agents", tmp_path / "agents")
    released_source = subprocess.check_output(["git", "show", "0fabd10:agents/expenses.py"], cwd=ROOT)
    (agents_directory / "expenses.py").write_bytes(released_source)
    options = {"data": tmp_path / "data", "embeddings": "off", "drain": 0.01}
    async with running(agents_directory, **options) as network:
        handle = await network.start("expenses.reimburse", json.loads((ROOT / "agents/claim.json").read_bytes()))
        with pytest.raises(NeedsPerson):
            await handle.wait(timeout=60)
        earlier_ids = {child.task.id for child in (await network.tree(handle.id)).children}
        [wait] = handle.waits
    async with running(ROOT / "agents", **options) as network:
        handle = await network.attach(handle.id)
        await handle.approve(wait)
        result = await handle.wait(timeout=60)
        child_ids = {child.task.id for child in (await network.tree(handle.id)).children}
    assert (result["total"], result["already_paid"], result["mailed"]) == ("408.79", False, True)
    assert [get_agent_name(task_id) for task_id in child_ids ^ earlier_ids] == ["mailer"]
