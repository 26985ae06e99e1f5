"""A long run in ComfyUI's real frontend, in Chromium."""

import re

from on_page import LISTED, SWITCH, training
from playwright.sync_api import expect


def step_shown(page):
    text = page.locator(".sba-figures b").first.text_content()
    return int(text.split("/")[0].replace(",", ""))


def points(page, chart):
    return len(page.locator(f".sba-{chart} .sba-curve").get_attribute("points").split())


def test_the_panel_follows_a_run_through_a_reload_a_switch_of_tabs_and_a_stop(tab, request):
    page, name = tab.page, f"watched_{request.node.callspec.indices['tab']}"
    state = page.locator(".sba-state")
    tab.build(training(name, steps=100_000, preview_every=10, validate_every=5))
    expect(state).to_have_text("Not started")
    tab.queue()
    try:
        expect(page.locator(".sba-previews")).to_contain_text("Step")
        figures = r"Step\d+ / 100,000Speed[\d.]+ s.*Time left\d.*RAM[\d.]+ / [\d.]+ GB"
        expect(page.locator(".sba-figures")).to_have_text(re.compile(figures))
        tab.wait(
            "[...document.querySelectorAll('.sba img')].filter((i) => i.naturalWidth).length == 2"
        )
        assert points(page, "loss") >= 10 and points(page, "validation") >= 2
        seen = step_shown(page)

        tab.reload()
        expect(page.locator(".sba-previews")).to_contain_text("Step")
        assert step_shown(page) >= seen and points(page, "loss") >= 10

        page.click(SWITCH.format("built"))  # another workflow, whose node has the same id
        expect(state).to_have_text("Not started")
        page.wait_for_timeout(700)
        expect(state).to_have_text("Not started", timeout=1)
    finally:
        tab.server.request("/interrupt", {})
    tab.wait(LISTED, f"{name}_00001_stopped_at_")
    page.click(SWITCH.format("opened"))
    expect(state).to_have_text("Stopped")
    expect(page.locator(".sba-notes")).to_contain_text("The same run continues from step")

    stopped = step_shown(page)
    tab.queue()
    try:
        expect(page.locator(".sba-notes")).to_contain_text(f"Resuming from step {stopped}")
        expect(page.locator(".sba-figures")).to_have_text(re.compile(figures))
        assert points(page, "loss") >= min(stopped, 60)
    finally:
        tab.server.request("/interrupt", {})
    expect(state).to_have_text("Stopped")
