"""Serves some small environments with the real `openenv` package, each under a path of its own.

It prints its port. `scripts/install-openenv` makes the Python environment that runs it.
"""

import os
import random
import socket
import time
import uuid
from typing import Literal

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from starlette.responses import JSONResponse


class Move(Action):
    """Walks along the corridor."""

    direction: Literal["left", "right", "crash", "sleep"]
    steps: int = 1


class Place(Observation):
    position: int
    goal: int
    sign: str = ""


class Corridor(Environment):
    """Each move costs 0.25, and the goal pays 2."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, episode_id=None, goal=None, **_):
        self.position, self.goal = 0, int(goal) if goal else 2 + seed % 3
        return Place(position=0, goal=self.goal, metadata={"secret": "hidden"})

    def step(self, action, **_):
        if action.direction == "crash":
            raise RuntimeError("The floor gave way.")
        time.sleep(3 if action.direction == "sleep" else 0)
        self.position += action.steps if action.direction == "right" else -action.steps
        done, sign = self.position == self.goal, "Wrong way! " * 99 * (self.position < 0)
        reward = 2 * done - 0.25
        return Place(position=self.position, goal=self.goal, sign=sign, done=done, reward=reward)


class Words(Action):
    text: str


class Reply(Observation):
    message: str


class Chat(Environment):
    """Pays for the bytes of two messages, so that even a random model has something to learn."""

    state = State()

    def reset(self, seed=None, **_):
        self.heard = 0
        return Reply(message=f"Say something about {seed}.")

    def step(self, action, **_):
        self.heard += 1
        reward = sum(action.text.encode()) % 7 / 7
        return Reply(message=f"I heard {action.text}", reward=reward, done=self.heard == 2)


class Unseeded(Chat):
    def reset(self, **_):
        return Reply(message=str(uuid.uuid4()))


class Quiz(Chat):
    """Lists its own tasks."""

    def list_splits(self):
        return ["train", "test"]

    def num_tasks(self, split):
        return {"train": 10, "test": 3}[split]

    def reset(self, split, index, **_):
        self.heard = 1
        return Reply(message=f"Question {index} of {split}.")


class Safe(MCPEnvironment):
    """Its code is found with one tool, and entered with another."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        tools = FastMCP("safe")

        @tools.tool
        def peek() -> str:
            """Shows the code."""
            return f"The code is {self.code}."

        @tools.tool
        def enter(code: int) -> dict:
            """Tries a code."""
            if code < 0:
                raise ValueError("The dial jammed.")
            self.is_open = code == self.code
            return {"open": self.is_open}

        super().__init__(tools)

    def reset(self, seed=None, **_):
        self.code, self.is_open = random.Random(seed).randrange(1000), False
        return Observation(metadata={"task": "Open the safe."})

    def _step_impl(self, action, **_):
        raise NotImplementedError

    async def step_async(self, action, **options):
        observation = await super().step_async(action, **options)
        observation.reward, observation.done = float(self.is_open), self.is_open
        return observation


def guarded(inner):
    async def app(scope, receive, send):
        if (b"authorization", b"Bearer sesame") not in scope["headers"]:
            return await JSONResponse({}, 401)(scope, receive, send)
        return await inner(scope, receive, send)

    return app


if __name__ == "__main__":
    app = FastAPI()
    app.mount("/corridor", create_fastapi_app(Corridor, Move, Place, max_concurrent_envs=3))
    app.mount("/chat", create_fastapi_app(Chat, Words, Reply))  # One session, by default.
    app.mount("/unseeded", create_fastapi_app(Unseeded, Words, Reply))
    app.mount("/quiz", create_fastapi_app(Quiz, Words, Reply))
    app.mount("/private", guarded(create_fastapi_app(Chat, Words, Reply)))
    app.mount(
        "/safe",
        create_fastapi_app(Safe, CallToolAction, CallToolObservation, max_concurrent_envs=2),
    )
    listener = socket.create_server(("127.0.0.1", 0))
    os.write(1, b"%d\n" % listener.getsockname()[1])
    # It drops a client that does not answer its pings, as it would after 40 s by default.
    config = uvicorn.Config(app, log_level="critical", ws_ping_interval=0.2, ws_ping_timeout=2)
    uvicorn.Server(config).run([listener])
