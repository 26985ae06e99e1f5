"""What SBA Loader's card says after a run, in Chromium."""

from on_page import build, made, pixels
from playwright.sync_api import expect
from support import locked_adapter

from harness.graph import Graph
from sba_core import save_adapter


def test_the_card_says_after_every_run_what_the_adapter_did_and_wires_the_clip(
    tab, shared_pipeline
):
    save_adapter(
        locked_adapter(shared_pipeline, "<b>zwx", 500),
        tab.server.base / "models/sba/told.safetensors",
    )
    graph = Graph()
    loader = graph.load_adapter("told.safetensors")
    latent = graph.sample(loader[0], "a red circle", size=64, steps=2)
    graph.picture(latent)
    text = graph.nodes[latent[0]]["inputs"]["positive"][0]
    build(tab, graph)
    usage = tab.page.locator(".sba-usage")

    def run(prompt, said):
        tab.choose(text, "text", prompt)
        picture = pixels(made(tab))
        expect(usage).to_contain_text(said)
        return picture

    acted = run("a red circle", "CLIP does not come from an SBA node")
    tab.page.get_by_role("button", name="Wire CLIP").click()
    encoders = [node for node in tab.prompt().values() if node["class_type"] == "CLIPTextEncode"]
    assert [node["inputs"]["clip"] for node in encoders] == [loader[3]] * 2
    assert run("a red circle", "Did not act: the prompt lacks '<b>zwx'.") != acted
    for _ in range(2):  # the second time, ComfyUI may have the pictures already
        run("b zwx, a red circle", "Acted: the prompt has the trigger.")
        run("b zxw, a red circle", "Did not act")
    run("b zxw, a red circle", "Did not act: the prompt lacks")
    tab.choose(loader.id, "strength", 0)
    run("b zwx", "Did not act: it is off")


def test_a_workflow_from_before_the_clip_sockets_keeps_its_links(new_tab, write_adapter):
    graph = Graph()
    strength = graph.add("PrimitiveFloat", value=0.5)[0]
    loader = graph.load_adapter(write_adapter().name, strength)
    applied = graph.add("SBAApply", model=loader[0], adapter=loader[1], strength=strength)
    graph.picture(graph.sample(applied[0], "a", size=64, steps=1))
    build(tab := new_tab(), graph)
    expected, workflow = tab.prompt(), tab.workflow()
    for node in (node for node in workflow["nodes"] if node["type"] in ("SBALoader", "SBAApply")):
        node["inputs"] = [each for each in node["inputs"] if each["name"] != "clip"]
        del node["outputs"][-1]
        for link in (link for link in workflow["links"] if link[3] == node["id"]):
            link[4] = [each["link"] for each in node["inputs"]].index(link[0])
    tab.open(workflow, "older")
    assert tab.prompt() == expected
    assert tab.on(loader.id, "node.outputs.map(({ type }) => type)")[-1] == "CLIP"
    tab.run()
