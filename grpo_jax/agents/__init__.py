"""Agents: coroutines from a task and a session to a trajectory."""
