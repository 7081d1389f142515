"""An approval policy across two replicas on PostgreSQL."""

import pytest

from depute.protocol.errors import Forbidden
from support.agents.policy_agents import create_ledger
from support.servers import serve_agent

pytestmark = pytest.mark.system


def test_a_partial_approval_reaches_the_owner_and_survives_a_takeover(postgres, tmp_path, connect):
    database, survivor_ledger = postgres.create_database(), create_ledger()
    with serve_agent(survivor_ledger, tmp_path / "survivor", database=database) as survivor:
        tokens = {name: survivor.issue_token(name, scopes=["finance"]) for name in ("rita", "fay", "finn")}
        rita, fay, finn = (connect(survivor, token) for token in tokens.values())
        with serve_agent(create_ledger(), tmp_path / "owner", database=database) as owner:
            task_id = connect(owner, tokens["rita"]).start("ledger.pay", {"payee": "acme", "amount": 20_000}).id
            for network in (rita, connect(survivor)):
                with pytest.raises(Forbidden):
                    network.attach(task_id).approve()
            assert fay.attach(task_id).approve(arguments={"amount": 15_000}).policy.approved_by == ["fay"]
        assert fay.attach(task_id).approve().policy.approved_by == ["fay"]
        finn.attach(task_id).approve()
        assert (rita.attach(task_id).wait(), survivor_ledger.config) == ("paid 15000", [("acme", 15_000)])
