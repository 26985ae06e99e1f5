"""What the tests of whole runs share."""

from support import same_weights

from sba_core import load_adapter


def states(out):
    return sorted(out.glob("*/*.sba-run"))


def assert_same(a, b):
    assert same_weights(a.adapter, b.adapter)
    assert same_weights(load_adapter(a.best), load_adapter(b.best))
    assert (a.losses, a.validation) == (b.losses, b.validation)
