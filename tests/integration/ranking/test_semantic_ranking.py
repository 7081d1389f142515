"""Semantic ranking, standalone and through a broker. The first run downloads the embedding model."""

import json
import re
import shutil
import subprocess
import sys
import threading
from dataclasses import replace
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from depute import Agent, Chooser, NoChoice, Runtime, SyncNetwork, TooClose
from depute.errors import SetupError
from depute.options import EMBEDDING_FILES
from depute.protocol.tools import Tool
from depute.ranking.encoder import OnnxEncoder
from depute.ranking.model_loader import MODEL_ID, MODEL_REVISION
from support.cli import run_cli
from support.paths import ROOT, SHARED_DIRECTORY
from support.ports import reserve_port
from support.processes import run_server_process
from support.servers import run_http_server, serve_network
from support.waiting import wait_until

CARDS = [json.loads(path.read_bytes()) for path in sorted((ROOT / "agent_cards").glob("*.json"))]


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    """A directory with the model. Vectors are cached there, not in the user's cache."""
    directory = tmp_path_factory.mktemp("model")
    for name in EMBEDDING_FILES:
        (directory / name).parent.mkdir(exist_ok=True)
        shutil.copy(hf_hub_download(MODEL_ID, name, revision=MODEL_REVISION), directory / name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(directory / "assets"))
        yield str(directory)


@pytest.fixture
def embedded_texts(monkeypatch):
    """Records the texts that are passed to the encoder."""
    texts, embed = [], OnnxEncoder.embed_text
    monkeypatch.setattr(OnnxEncoder, "embed_text", lambda self, text: texts.append(text) or embed(self, text))
    return texts


def create_tool(name, description):
    return Tool(*name.split("."), description, {})


def test_semantic_ranking_finds_a_skill_with_no_matching_term(model_directory):
    cards = [create_tool("vet.visit", "Book a doctor for a sick animal."), create_tool("garage.fix", "Repair a car.")]
    query = "my puppy is unwell and should be examined"
    [match, other] = Chooser(cards, embeddings=model_directory).rank(query)
    assert (match.name, match.words_alone, other.fits) == ("vet.visit", None, False)
    assert re.fullmatch(r"meaning: 0\.\d\d; no words in common", match.why)
    [match, _] = Chooser(cards, embeddings="off").rank(query)
    assert (match.fits, match.words_alone) == (False, "embeddings are turned off")


def test_the_embedding_model_is_used_by_default(model_directory, monkeypatch):
    monkeypatch.delenv("DEPUTE_EMBEDDINGS")
    match = Chooser(CARDS).rank("how many yen is 20 bucks")[0]
    assert (match.name, match.fits, match.words_alone) == ("currency.convert", True, None)


@pytest.mark.parametrize("is_semantic", [True, False])
def test_queries_of_the_example_agents_select_the_expected_skills(model_directory, is_semantic):
    chooser = Chooser(CARDS, embeddings=model_directory if is_semantic else "off")
    queries = re.findall(r'runtime\.choose\("(.+?)"', (ROOT / "agents" / "expenses.py").read_text())
    assert [chooser.choose(query).name for query in queries] == [
        "currency.convert",
        "library.search",
        "clock.now",
        "clock.add_business_days",
    ]


@pytest.mark.parametrize(
    "query",
    ["convert this video to a gif", "a poem on money", "weather in Paris", "", "🙂", "hm \ud800", "z" * 20_000],
    ids=lambda query: ascii(query[:20]),
)
def test_no_skill_fits_an_unrelated_query(model_directory, query):
    assert [match.name for match in Chooser(CARDS, embeddings=model_directory).rank(query) if match.fits] == []


@pytest.mark.parametrize("is_semantic", [True, False])
@pytest.mark.parametrize("query", ["make a payment to Ada", "pay Ada", "send Ada 20 euros"])
def test_no_pure_skill_is_chosen_for_a_payment(model_directory, is_semantic, query):
    with pytest.raises(NoChoice, match="asks for an effect"):
        Chooser(CARDS, embeddings=model_directory if is_semantic else "off").choose(query)


def test_an_agent_name_is_matched_lexically_but_not_embedded(model_directory):
    tools = [create_tool(f"{agent}.visit", "Book a doctor for a sick animal.") for agent in ("falcon", "zephyr")]
    chooser = Chooser(tools, embeddings=model_directory)
    assert len({match.score for match in chooser.rank("my puppy is unwell")}) == 1
    assert chooser.rank("my puppy is unwell, ask zephyr")[0].agent == "zephyr"


def test_a_name_of_a_skill_is_not_stripped_as_an_argument(model_directory, embedded_texts):
    Chooser([create_tool("tools.jira_search", "Search.")], embeddings=model_directory).rank("find Jira bugs by Ada")
    assert embedded_texts[-2:] == ["find Jira bugs by Ada", "find Jira bugs by "]


def test_the_question_at_the_end_of_a_long_request_is_read(model_directory):
    query = "It has been a long and rather tiring afternoon. " * 50 + "How many yen is 20 bucks?"
    assert Chooser(CARDS, embeddings=model_directory).rank(query)[0].name == "currency.convert"


def test_recorded_needs_generalize_by_meaning_and_are_not_cached_on_disk(model_directory, monkeypatch):
    chooser = Chooser([create_tool("ops.k9", "Runs procedure K9."), *CARDS], embeddings=model_directory)
    query = "my puppy is unwell"
    assert not any(match.fits for match in chooser.rank(query))
    monkeypatch.delattr(OnnxEncoder, "embed_with_cache")
    for need in "the dog is sick", "our pet has been vomiting", "find a vet for an ill terrier":
        chooser.record_choice(need, "ops.k9")
    [match] = chooser.rank(query, limit=1)
    assert (match.name, match.fits) == ("ops.k9", True)
    assert chooser.choose("convert money between currencies").name == "currency.convert"


def test_a_non_latin_query_falls_back_to_lexical_ranking(model_directory):
    chooser = Chooser([create_tool("sky.look", "Прогноз погоды на завтра")], embeddings=model_directory)
    [related], [unrelated] = chooser.rank("прогноз погоды"), chooser.rank("купить билет на поезд")
    assert (related.fits, unrelated.fits, unrelated.words_alone) == (
        True,
        False,
        "the embedding model reads only English",
    )


@pytest.mark.parametrize("query", ["", " ", "12 + 30"])
def test_a_query_without_letters_is_not_reported_as_another_language(model_directory, query):
    assert Chooser(CARDS, embeddings=model_directory).rank(query)[0].words_alone == "the need has no letters"


def test_only_new_text_is_embedded_and_vectors_are_cached_on_disk(model_directory, embedded_texts, tmp_path):
    tea, soup = create_tool("cafe.brew", "Brew oolong."), create_tool("cafe.cook", "Cook borscht.")
    chooser = Chooser([tea, *CARDS], embeddings=model_directory, wait=False)
    assert chooser.prepare_index(0)
    assert chooser.rank("soup")[0].words_alone == "new skills are still being embedded"
    assert not chooser.prepare_index()
    embedded_texts.clear()
    chooser.update_agent("cafe", [tea, soup])
    chooser.prepare_index()
    assert embedded_texts == ["cook", "cook: Cook borscht.", "borscht"]
    embedded_texts.clear()
    copied_directory = shutil.copytree(model_directory, tmp_path / "copy", ignore=shutil.ignore_patterns("assets"))
    assert Chooser([tea, soup, *CARDS], embeddings=str(copied_directory)).rank("soup") == chooser.rank("soup")
    assert set(embedded_texts) == {"", "soup"}


@pytest.mark.parametrize("is_semantic", [True, False])
def test_an_updated_index_ranks_like_a_rebuilt_one(model_directory, is_semantic):
    embeddings, query = model_directory if is_semantic else "off", "send money by mail"
    unchanged, changed = create_tool("bank.wire", "Send money."), create_tool("post.send", "Send a parcel by mail.")
    chooser = Chooser(
        [create_tool("gone.send", query), unchanged, create_tool("post.send", "Money by mail.")], embeddings=embeddings
    )
    assert "gone.send" in [match.name for match in chooser.rank(query) if match.fits]
    chooser.update_agent("gone", [])
    chooser.update_agent("post", [changed])
    assert chooser.rank(query) == Chooser([changed, unchanged], embeddings=embeddings).rank(query)


def test_a_directory_without_a_valid_model_is_reported(model_directory, tmp_path, caplog):
    with pytest.raises(SetupError, match=r"directory with onnx/model_quantized\.onnx and tokenizer\.json"):
        Chooser([], embeddings=str(tmp_path))
    shutil.copytree(model_directory, tmp_path, dirs_exist_ok=True)
    (tmp_path / EMBEDDING_FILES[0]).write_text("truncated")
    match = Chooser(CARDS, embeddings=str(tmp_path)).rank("convert money")[0]
    assert (match.name, match.words_alone) == ("currency.convert", "the embedding model could not be loaded")
    assert EMBEDDING_FILES[0] in caplog.text


@pytest.mark.parametrize("fallback_reason", [None, "the embedding model could not be downloaded"])
def test_a_broker_ranks_lexically_until_the_download_completes(model_directory, tmp_path, fallback_reason):
    download_allowed = threading.Event()

    class FakeHubHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            download_allowed.wait()
            name = self.path.partition(f"{MODEL_REVISION}/")[2]
            body = Path(model_directory, name).read_bytes() if name and not fallback_reason else b""
            self.send_response(200 if body else 403)
            for header, value in {
                "content-length": len(body),
                "etag": len(body),
                "x-repo-commit": MODEL_REVISION,
            }.items():
                self.send_header(header, str(value))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

    with run_http_server(ThreadingHTTPServer(("127.0.0.1", 0), FakeHubHandler)) as hub:
        env = {"DEPUTE_EMBEDDINGS": "hub", "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
        env["HF_HUB_ETAG_TIMEOUT"] = "60"
        env |= {name: str(tmp_path / name) for name in ("HF_HOME", "HF_HUB_CACHE", "HF_ASSETS_CACHE")}
        try:
            with (
                run_server_process("up", "--demo", port=reserve_port(), cwd=tmp_path, env=env),
                SyncNetwork(data=tmp_path / ".depute") as network,
            ):
                completed = run_cli("choose", "convert money", cwd=tmp_path)
                assert completed.stdout.startswith("currency.convert")
                assert completed.stderr == "Lexical ranking only: the embedding model is still downloading.\n"
                download_allowed.set()
                wait_until(lambda: network.choose("convert money").words_alone == fallback_reason)
        finally:
            download_allowed.set()


def create_office_agents():
    agents = {name: Agent(name, "A test agent.") for name in ("east", "west", "desk")}

    def convert(amount: Decimal) -> str:
        """Convert money between currencies."""
        return "converted"

    for name in "east", "west":
        agents[name].skill(convert, effect="pure")
    desk = agents["desk"]

    @desk.skill(effect="pure")
    def customer_by_id(id: int) -> str:
        """Look up a customer."""
        return "by id"

    @desk.skill(effect="pure")
    def customer_by_email(email: str) -> str:
        """Look up a customer."""
        return "by email"

    @desk.skill(effect="pure", scopes=["hr"])
    def salary(name: str) -> int:
        """Tell the salary of an employee."""
        return 1

    @desk.skill(effect="pure")
    async def relay(query: str, runtime: Runtime, arguments: dict | None = None) -> str:
        """A test skill."""
        try:
            return (await runtime.choose(query, arguments)).name
        except NoChoice as error:
            return type(error).__name__

    return agents.values()


@pytest.fixture(scope="module", params=["semantic", "lexical"])
def broker(request, model_directory, tmp_path_factory):
    embeddings = model_directory if request.param == "semantic" else "off"
    with serve_network(create_office_agents(), tmp_path_factory.mktemp("office"), embeddings=embeddings) as server:
        yield server


@pytest.fixture
def network(broker):
    with SyncNetwork(broker.url, token=broker.issue_token("ada")) as network:
        yield network


def test_ambiguous_matches_raise_and_arguments_disambiguate(network):
    query = "look up a customer"
    with pytest.raises(TooClose, match=r"desk\.customer_by_\w+ and desk\.customer_by_\w+ are too close"):
        network.choose(query)
    assert network.choose(query, {"id": 7}).name == "desk.customer_by_id"
    assert [match.name for match in network.rank(query, arguments={"email": "a@b.example"})] == [
        "desk.customer_by_email"
    ]
    with pytest.raises(NoChoice, match="with these arguments"):
        network.choose(query, {"id": "seven"})
    assert network.call("desk.relay", {"query": query}) == "TooClose"
    assert network.call("desk.relay", {"query": query, "arguments": {"id": 7}}) == "desk.customer_by_id"


def test_one_skill_on_two_agents_is_a_failover_pair(network):
    choice = network.choose("convert money", {"amount": Decimal("1.50")})
    assert {choice.name, *(match.name for match in choice.runners_up)} == {"east.convert", "west.convert"}


def test_a_skill_whose_scope_the_caller_lacks_is_excluded(broker, network):
    query = "the salary of an employee"
    assert "desk.salary" not in [match.name for match in network.rank(query, limit=100)]
    assert network.call("desk.relay", {"query": query}) == "NoChoice"
    with SyncNetwork(broker.url, token=broker.issue_token("grace", scopes=["hr"])) as authorized_network:
        assert authorized_network.choose(query).name == "desk.salary"


def test_the_benchmark_skips_without_its_data(tmp_path):
    command = [sys.executable, "-m", "bench.chooser", "--routing", tmp_path / "absent"]
    completed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (completed.returncode, completed.stdout) == (0, "")
    assert "no routing data" in completed.stderr


def test_confidence_is_calibrated_on_the_catalog_of_the_repository(model_directory, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from bench.routing.datasets import load_calibration_dataset, sample_networks
    from bench.routing.metrics import compute_selection, evaluate_requests

    networks = list(sample_networks(load_calibration_dataset(), 20, 300))
    for embeddings, min_coverage in (model_directory, 0.4), ("off", 0.3):
        results = [result for network in networks for result in evaluate_requests(network, embeddings)]
        selection = compute_selection(results)
        assert selection.precision >= 0.88
        assert selection.coverage >= min_coverage


@pytest.mark.parametrize(
    ("query", "name"), [("fuel usage", "fleet.fuel_usage"), ("invoice total", "shop.invoice_total")]
)
def test_an_obvious_need_is_picked_among_200_skills(model_directory, monkeypatch, query, name):
    monkeypatch.syspath_prepend(ROOT)
    from bench.routing.datasets import load_calibration_dataset

    tools = [
        create_tool("fleet.fuel_usage", "Fuel consumed by a vehicle over a period."),
        create_tool("shop.invoice_total", "The total amount of an invoice."),
        *load_calibration_dataset().tools.values(),
    ]
    chooser = Chooser([replace(tool, effect="pure") for tool in tools], embeddings=model_directory)
    assert chooser.choose(query).name == name


@pytest.mark.skipif(not (SHARED_DIRECTORY / "data" / "routing").is_dir(), reason="reads the routing data in ../shared")
def test_the_chooser_beats_the_baselines_on_toole(model_directory, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from bench.routing.datasets import load_dataset
    from bench.routing.metrics import compute_ranking_metrics, evaluate_requests

    dataset = load_dataset(SHARED_DIRECTORY / "data" / "routing" / "toole")
    metrics = compute_ranking_metrics(evaluate_requests(dataset, model_directory))
    assert metrics["ndcg"] > 0.639
    assert metrics["auroc"] > 0.774
