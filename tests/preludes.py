"""Code for a new process to run first, which saves it seconds and changes nothing that it does."""

# As in conftest.py. Imports and tracing are most of a tiny run, and leave little garbage.
FEW_COLLECTIONS = """
import atexit, gc
gc.set_threshold(100_000)
atexit.register(gc.freeze)
"""

# tensorboardX imports PyTorch if that is installed, which it is only for the tests.
BEFORE_TRAINING = f"""{FEW_COLLECTIONS}
import sys
sys.modules["torch"] = None
import tensorboardX
del sys.modules["torch"]
"""
