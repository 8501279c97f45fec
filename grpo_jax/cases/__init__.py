"""Memento: a bank of cases, the Q-function that ranks them, and the agent that reads them."""
