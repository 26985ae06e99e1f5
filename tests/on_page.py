"""What the tests of the page share. Importing it gives their assertions time for a busy CPU."""

import hashlib

from PIL import Image
from playwright.sync_api import expect

from harness.graph import Graph

LISTED = """(name) => LiteGraph.createNode("SBALoader").widgets[0].options.values
    .some((value) => value.startsWith(name))"""


SWITCH = ".workflow-tab:has-text('{}')"

LOADERS = "app.graph.findNodesByType('SBALoader')"
expect.set_options(timeout=30_000)


def training(name, **settings):
    graph = Graph()
    watch = {"preview_prompts": "a red circle\n<img src=x onerror=alert(1)>", "preview_steps": 1}
    graph.train(graph.dataset(trigger="zwx"), name, **{**watch, **settings})
    return graph


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def generating(name):
    graph = Graph()
    latent = graph.sample(graph.load_adapter(name)[0], "zwx, a red circle", size=64, steps=3)
    images = graph.add("VAEDecode", samples=latent, vae=graph.vae)[0]
    graph.add("SaveImage", images=images, filename_prefix="shared")
    return graph


def build(tab, graph):
    tab.command("Comfy.RefreshNodeDefinitions")
    tab.build(graph)
    for key, node in graph.nodes.items():
        if node["class_type"] == "KSampler":
            tab.choose(key, "control_after_generate", "fixed")


def made(tab):
    (shown,) = (each for each in tab.run().values() if "text" not in each)
    return tab.server.file(shown["images"][0])


def pixels(path):
    return Image.open(path).tobytes()


def loaders(tab):
    nodes = tab.prompt().values()
    return [node["inputs"] for node in nodes if node["class_type"] == "SBALoader"]


def export(tab, folder):
    with tab.page.expect_download() as download:
        tab.command("SBA.ExportBundle")
    download.value.save_as(path := folder / download.value.suggested_filename)
    return path
