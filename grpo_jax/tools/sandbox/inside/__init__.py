"""Holds the code that runs inside the sandbox, where only this folder is visible.

It imports little, since each page of the worker makes every fork slower.
"""
