"""Settings for the whole run."""

import gc


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks through all that the tests have imported
