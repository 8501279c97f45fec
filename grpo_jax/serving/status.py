"""One tenant's status page."""

import importlib.resources
import time
from typing import Any

import jinja2

from grpo_jax.serving.accounts import report
from grpo_jax.serving.service import Service

# Escaping keeps stored text as text. This is for the case that it should fail.
PAGE_HEADERS = {
    "content-security-policy": "default-src 'none'; style-src 'unsafe-inline'",
    "x-frame-options": "deny",
    "cache-control": "no-store",
    "x-content-type-options": "nosniff",
}
_SHOWN = 50


async def status_of(service: Service, tenant: str, shows_queries: bool) -> dict[str, Any]:
    """Returns the tenant's figures, and with `shows_queries` its recent decisions too."""
    await service.write_tallies()
    found = await service.workers.run(report, service.ledger, tenant)
    await service.drop_forgotten()
    notes = [note for note in reversed(service.recent) if shows_queries and note.tenant == tenant]
    recent = [
        {"time": time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(note.time))}
        | {"trajectory_id": note.episode, "query": note.query}
        | {"action": note.action, "reason": note.reason}
        for note in notes[:_SHOWN]
    ]
    settings = {"rollout": service.rollout, "error_budget": service.reuse.error_budget}
    return (
        {"tenant": tenant}
        | settings
        | found
        | {"recent": recent, "recent_hidden": not shows_queries}
    )


def render(status: dict[str, Any]) -> str:
    source = importlib.resources.files(__package__).joinpath("status.html").read_text("utf-8")
    return jinja2.Template(source, autoescape=True).render(status=status)
