"""Train an SBA in a real ComfyUI, then sample with and without it. Run by `python dev.py demo`."""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

from PIL import Image, ImageDraw

from harness.environment import ROOT
from harness.graph import Graph
from harness.server import Server, running_server

TRIGGER = "sunset"
HELD_OUT = ROOT / "demo" / "held_out"
# The miniature is far narrower than SDXL, and takes a higher rate.
RECIPE = {"steps": 1500, "batch_size": 4, "lr": 5e-3, "lr_gate": 5e-3}
_LABEL, _TILE, _GAP = 150, 128, 6


def train(server: Server) -> str:
    """Return the adapter's name in SBA Loader."""
    shutil.copytree(HELD_OUT, server.base / "input" / "held_out")
    graph = Graph()
    validation = graph.dataset("held_out", trigger=TRIGGER)
    node = graph.train(graph.dataset(trigger=TRIGGER), "sunset", validation=validation, **RECIPE)
    shown = server.run(graph)[node.id]
    print(shown["text"][0])
    return str(shown["sba_saved"][0]["name"])


def sample(server: Server, adapter: str, prompts: list[str]) -> list[list[Image.Image]]:
    """A row from the base model, and a row with the adapter, on the same prompts and seeds."""
    graph = Graph()
    rows = [
        [graph.picture(graph.sample(model, text, seed=seed)) for seed, text in enumerate(prompts)]
        for model in (graph.model, graph.load_and_route(adapter)[0])
    ]
    shown = server.run(graph)
    return [[server.picture(shown[node.id]) for node in row] for row in rows]


def sheet(rows: dict[str, list[Image.Image]], headings: list[str]) -> Image.Image:
    cell, top = _TILE + _GAP, 24
    page = Image.new("RGB", (_LABEL + len(headings) * cell, top + len(rows) * cell), "#dddddd")
    pen = ImageDraw.Draw(page)
    for column, heading in enumerate(headings):
        pen.text((_LABEL + column * cell, 4), heading, "black", font_size=13)
    for row, (label, pictures) in enumerate(rows.items()):
        pen.text((8, top + row * cell + 45), label, "black", font_size=15)
        for column, picture in enumerate(pictures):
            page.paste(picture.resize((_TILE, _TILE)), (_LABEL + column * cell, top + row * cell))
    return page


def main() -> None:
    parser = argparse.ArgumentParser(prog="python dev.py demo", description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "demo" / "output")
    output = parser.parse_args().output
    output.mkdir(parents=True, exist_ok=True)
    started = time.monotonic()
    captions = sorted(HELD_OUT.glob("*.txt"))
    subjects = [caption.read_text().strip() for caption in captions]

    print("Starting ComfyUI on 127.0.0.1", flush=True)
    with tempfile.TemporaryDirectory() as base, running_server(Path(base)) as server:
        print(f"Training {RECIPE['steps']} steps on the miniature SDXL", flush=True)
        adapter = train(server)
        shutil.copy(server.base / "output" / "sba" / adapter, output)
        before, after = sample(server, adapter, [f"{TRIGGER}, {text}" for text in subjects])

    rows: dict[str, list[Image.Image]] = {
        "The dataset's look\n(held-out pictures)": [
            Image.open(c.with_suffix(".png")) for c in captions
        ],
        "Before:\nthe miniature": before,
        "After:\nwith SBA Loader": after,
    }
    sheet(rows, subjects).save(output / "before_after.png")
    print(f"Took {time.monotonic() - started:.0f} s. Open {output / 'before_after.png'}")


if __name__ == "__main__":
    main()
