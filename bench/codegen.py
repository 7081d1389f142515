"""Generates a client for every card and routing schema in a data directory, imports it and runs strict mypy on it.

It also times `depute generate` on cards with 1 and 500 skills.
"""

import argparse
import importlib
import json
import subprocess
import sys
import time
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory

from depute.codegen.base import TypedModel
from depute.codegen.output import generate_modules, write_modules
from depute.protocol.card_reader import UnusableCard, parse_card

ROOT = Path(__file__).parents[1]
SKILLS_PER_CARD = 500


def build_routing_documents(data_directory):
    """Each schema is used as the output schema too, so that it also becomes a model."""
    for path in sorted(data_directory.glob("routing/*/skills.jsonl")):
        rows = map(json.loads, path.read_bytes().splitlines())
        for index, batch in enumerate(batched(rows, SKILLS_PER_CARD, strict=False)):
            skills = [
                {"id": row["name"], "description": row["description"]}
                | dict.fromkeys(("inputSchema", "outputSchema"), row["input_schema"])
                for row in batch
            ]
            yield {"name": f"{path.parent.name}-{index}", "skills": skills}


def check_corpus(data_directory, directory):
    cards = [parse_card(document) for document in build_routing_documents(data_directory)]
    for path in sorted(data_directory.glob("cards/*.json")):
        try:
            cards.append(parse_card(json.loads(path.read_bytes()), path.name))
        except UnusableCard as error:
            print(error)
    modules = generate_modules(cards, directory / "corpus")
    write_modules(modules, directory / "corpus")
    sys.path.append(str(directory))
    for module in modules:
        importlib.import_module(f"corpus.{module.path.stem}")
    models = TypedModel.__subclasses__()
    for model in models:
        model.model_rebuild()
    skill_count = sum(len(card.skills) for card in cards)
    print(f"Imported {len(modules)} modules from {len(cards)} cards: {skill_count} skills and {len(models)} models.")
    subprocess.run([sys.executable, "-m", "mypy", "--strict", directory / "corpus"], cwd=ROOT, check=True)


def time_command(data_directory, directory):
    document = next(build_routing_documents(data_directory))
    for skill_count in (1, SKILLS_PER_CARD):
        card_path = directory / f"card-{skill_count}.json"
        card_path.write_text(json.dumps(document | {"skills": document["skills"][:skill_count]}))
        command = [sys.executable, "-m", "depute_cli", "generate", card_path, "--output", directory / str(skill_count)]
        start_time = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        print(f"depute generate, {skill_count} skills: {time.perf_counter() - start_time:.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=ROOT.parent / "shared/data", help="Has cards/ and routing/.")
    parser.add_argument("--output", type=Path, help="Keep the modules in this directory.")
    options = parser.parse_args()
    if not (options.data / "cards").is_dir():
        parser.error(f"{options.data} has no cards/ directory. Pass another --data.")
    with TemporaryDirectory() as temporary_directory:
        output_directory = (options.output or Path(temporary_directory)).absolute()
        check_corpus(options.data, output_directory)
        time_command(options.data, output_directory)
