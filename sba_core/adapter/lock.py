"""The trigger lock: an adapter acts only on pictures whose prompt names one of its triggers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..errors import SBAError
from ..settings import MAX_TRIGGER, LockSettings
from ..triggers import names_a_trigger, split_triggers

KEY, BY_WORDS = "sba_lock", "words"  # in an adapter's metadata
Prompt = Sequence[str] | None  # every text that a prompt was encoded from, or None if not known


@dataclass(frozen=True)
class Lock:
    triggers: str  # separated by commas

    def opens(self, positive: Prompt) -> bool:
        """Decide for a whole picture, from its positive prompt alone. Unknown words open the lock.

        The negative pass must get the same answer. Guidance multiplies whatever differs between
        the two, so an adapter that acted in only one would come out CFG times too strong.
        """
        return positive is None or any(names_a_trigger(text, self.triggers) for text in positive)


def lock_of(metadata: Mapping[str, str]) -> Lock | None:
    """Return the lock that an adapter's metadata describes. What KEY holds makes no difference."""
    triggers = metadata.get("sba_trigger", "")[:MAX_TRIGGER]
    return Lock(triggers) if KEY in metadata and split_triggers(triggers) else None


def with_lock(metadata: Mapping[str, str], triggers: str, locked: bool) -> dict[str, str]:
    """Return the metadata with these triggers, and locked to them if there are any and `locked`."""
    triggers = ", ".join(split_triggers(triggers))
    if len(triggers) > MAX_TRIGGER:
        raise SBAError(f"An adapter's triggers must be at most {MAX_TRIGGER} characters in all.")
    old = KEY, "modelspec.trigger_phrase"
    new = {key: text for key, text in metadata.items() if key not in old} | {
        "sba_trigger": triggers
    }
    if triggers:
        new["modelspec.trigger_phrase"] = triggers
    if triggers and locked:
        new[KEY] = BY_WORDS
    return new


def edited(metadata: Mapping[str, str], changes: LockSettings) -> dict[str, str]:
    """Return the metadata with the user's changes to the triggers and the lock."""
    if changes == LockSettings():
        return dict(metadata)
    triggers = changes.trigger.strip() or metadata.get("sba_trigger", "")
    if changes.lock == "on" and not split_triggers(triggers):
        raise SBAError("This adapter has no trigger to be locked to. Give it one.")
    locked = KEY in metadata if changes.lock == "keep" else changes.lock == "on"
    return with_lock(metadata, triggers, locked=locked)
