"""Things that the user should hear of while a sampler runs."""

import logging

from server import PromptServer

from ...sba_core.adapter.stacked import UNetAdapter


def say_silent(adapter: UNetAdapter) -> None:
    trigger = adapter.metadata.get("sba_trigger", "")[:200]
    text = (
        f"An adapter is locked to {trigger!r}, and did not find that in the prompt, so it does "
        "nothing. To use it anyway, turn on force_open in SBA Apply."
    )
    logging.info(text)
    PromptServer.instance.send_sync("sba.silent", text, PromptServer.instance.client_id)
