"""The limits on Python that a model wrote."""

from ml_collections import ConfigDict


def defaults() -> ConfigDict:
    sandbox = ConfigDict()
    sandbox.seconds = 5.0  # Of one call, without its waits in the queue and for tools.
    sandbox.memory_mb = 1024  # The address space of each process.
    sandbox.processes = 8  # Of an episode at one time, with its threads.
    sandbox.disk_mb = 16  # Of an episode's /tmp.
    sandbox.output_chars = 600  # Of a call's output that the model is shown.
    sandbox.tool_calls = 1000  # That one call's code may make.
    sandbox.concurrency = 0  # Calls that run at once. 0 is three for each core.
    sandbox.max_open = 256  # Episodes that hold a process at once. Later ones wait.
    # Where isolation is unavailable, run the code anyway, with your files and your network.
    sandbox.allow_unisolated = False
    return sandbox
