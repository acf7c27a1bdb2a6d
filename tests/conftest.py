"""Settings for the whole run."""

import gc
import signal


def pytest_configure():
    # A shell's background job ignores SIGINT, and a test that interrupts an endless fit would then never end.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks through all that the tests have imported
