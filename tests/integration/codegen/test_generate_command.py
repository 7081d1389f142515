"""`depute generate` on card files: drift, determinism and the files that it may write."""

import ast
import json
import sys

import pytest

from depute.agent_modules import import_agent_file, isolate_agent_modules
from support.cli import run_cli
from support.codegen_cards import INTEGER, STRING, build_document, build_names_document, build_object

RESERVE = build_object({"sku": STRING, "count": INTEGER}, title="Reservation")


@pytest.fixture
def generate(tmp_path):
    def run_generate(*documents, check=False, status=0, **options):
        (tmp_path / "cards.json").write_text(json.dumps(documents))
        arguments = ["cards.json", "--output", "clients", *["--check"] * check]
        return run_cli("generate", *arguments, cwd=tmp_path, status=status, **options)

    return run_generate


def test_check_names_what_drifted_and_writes_nothing(generate, tmp_path):
    document = build_document("stock", {"reserve": RESERVE, "release": build_object({"id": STRING})})
    assert generate(document, check=True, status=1).stdout == "clients/stock.py: the file is missing\n"
    assert not (tmp_path / "clients").exists()
    generate(document)
    source = (tmp_path / "clients/stock.py").read_text()
    generate(document | {"url": "https://stock.example", "version": "2"}, check=True)

    changed = build_object({"sku": INTEGER, "count": INTEGER}, title="Reservation")
    output = generate(build_document("stock", {"reserve": changed, "count": None}), check=True, status=1).stdout
    assert sorted(line.removeprefix("clients/stock.py: ") for line in output.splitlines()) == [
        "class ReleaseResult was removed",
        "class Reservation was changed",
        "skill count was added",
        "skill release was removed",
        "skill reserve was changed",
    ]
    assert (tmp_path / "clients/stock.py").read_text() == source


def test_check_reports_a_constraint_that_no_type_expresses(generate):
    def build_card(maximum):
        return build_document("stock", {"add": build_object({"counts": {"items": INTEGER | {"maximum": maximum}}})})

    generate(build_card(10))
    assert generate(build_card(5), check=True, status=1).stdout == "clients/stock.py: skill add was changed\n"


def test_check_ignores_layout_but_not_an_edit(generate, tmp_path):
    generate(document := build_document("stock", {"reserve": RESERVE}))
    path = tmp_path / "clients/stock.py"
    source = path.read_text()
    path.write_text(f"{source.splitlines()[0]}\n{ast.unparse(ast.parse(source))}", newline="\r\n")
    generate(document, check=True)
    path.write_text(source.replace('"sku": sku', '"sku": count'))
    assert "skill reserve was changed" in generate(document, check=True, status=1).stdout
    path.write_text(f"{source}<<<<<<< HEAD\n")
    assert "not a valid client module" in generate(document, check=True, status=1).stdout
    generate(document)
    assert path.read_text() == source


def test_another_process_writes_the_same_source(generate):
    generate(build_names_document())
    completed = generate(build_names_document(), in_process=False, env={"PYTHONHASHSEED": "1"})
    assert "Wrote 0 modules; 1 unchanged." in completed.stderr


def test_a_file_that_was_not_generated_for_the_agent_is_kept(generate, tmp_path):
    (directory := tmp_path / "clients").mkdir()
    (directory / "stock.py").write_text("agent = None\n")
    documents = [build_document(name, {"reserve": RESERVE}) for name in ("my-shop", "stock")]
    assert "stock.py was not written by `depute generate`" in generate(*documents, status=1).stderr
    assert {path.name: path.read_text() for path in directory.iterdir()} == {"stock.py": "agent = None\n"}

    generate(documents[0])
    other_agent = build_document("My Shop", {"reserve": RESERVE})
    assert "is the client of the agent 'my-shop'" in generate(other_agent, status=1).stderr


def test_each_agent_gets_an_importable_file_inside_the_directory(generate, tmp_path):
    names = ["my-shop", "my_shop", "../up", "class", "__init__", "3D", "x" * 300]
    generate(*(build_document(name, {"reserve": RESERVE}) for name in names), build_document("class", {"a": None}))
    stems = {path.stem for path in tmp_path.rglob("*.py") if path.parent.name == "clients"}
    assert stems == {"__init__", "my_shop", "my_shop_2", "up", "class_", "class_2", "init", "n_3d", "x" * 60}


def test_bad_input_is_named(generate, tmp_path, monkeypatch):
    assert "cards.json is not a valid Agent Card" in generate({"name": "stock"}, status=1).stderr
    assert "is a file" in run_cli("generate", "--output", tmp_path / "cards.json", status=2).stderr
    monkeypatch.setitem(sys.modules, "datamodel_code_generator", None)
    assert "pip install 'depute[codegen]'" in generate(build_document("stock", {"a": None}), status=1).stderr


def test_two_agent_directories_each_import_their_own_clients(tmp_path):
    for version in ("old", "new"):
        (tmp_path / "card.json").write_text(json.dumps(build_document("stock", {version: RESERVE})))
        run_cli("generate", "card.json", "--output", f"{version}/stock_clients", cwd=tmp_path)
        (tmp_path / version / "shop.py").write_text(
            f"from stock_clients.stock import StockClient\nmethod = StockClient.{version}\n"
        )
        with isolate_agent_modules():
            assert import_agent_file(tmp_path / version / "shop.py").method.__name__ == version
