"""Whose episodes a round of `distill` may learn from.

A model may repeat what it learned to anyone, so tenants are mixed only where the user says so.
That holds across rounds too: each version records the tenants that its weights learned from.
"""

import collections
from collections.abc import Collection, Sequence

from grpo_jax.memory.records import digest
from grpo_jax.recipes.workdir import Workdir
from grpo_jax.reuse.lessons import Lesson
from grpo_jax.types import InputError

_MAX_LISTED = 20


def tenant_key(name: str) -> str:
    """Returns a tenant's name with each part digested, since a part may be a user's address."""
    return "/".join(map(digest, name.split("/")))


def tenants_in_weights(source: Workdir, stored: Sequence[Lesson]) -> set[str]:
    """Returns the keys of the tenants that a version, or a run that branches from one, learned.

    Format 1 did not record them, so such a version may hold any tenant of the stored lessons.
    """
    seen = set()
    while (promotion := source.read("promotion")) is None:
        seen.add(source.path)
        parent = source.stored_config().warm_start.run if source.read("config") else ""
        if not parent or (source := Workdir(parent)).path in seen:
            return set()
    if "tenants" not in promotion and "trained_on" in promotion:
        return {tenant_key(lesson.tenant) for lesson in stored}
    return set(promotion.get("tenants", ()))


def choose_lessons(
    stored: Sequence[Lesson],
    earlier: Collection[str],
    partition: str | None,
    tenants: Collection[str],
    mix: bool,
) -> list[Lesson]:
    """Returns the lessons to learn from, and refuses to mix tenants unless it is told to.

    Args:
      earlier: the keys of the tenants that the starting weights have learned from.
      tenants: the names that may be mixed. With none, there must be only one tenant.
      mix: makes each name stand for those under it too, or with no name, allows every tenant.
    """
    lessons = [lesson for lesson in stored if partition in (None, lesson.partition)]
    if not lessons or (mix and not tenants):
        return lessons
    counts = collections.Counter(lesson.tenant for lesson in lessons)
    if not tenants and len(counts) > 1:
        raise InputError(
            f"The memory holds successes of {len(counts)} tenants, and a model may repeat one's"
            f" data to another:\n{_listing(counts)}\nChoose one with --tenant=NAME, or add"
            " --mix_tenants if each may see the others' data."
        )

    keys = {name: tenant_key(name) for name in {lesson.tenant for lesson in stored}}
    known, allowed = {*keys.values(), *earlier}, set()
    for name in tenants or counts:
        wanted = tenant_key(name)
        found = {key for key in known if key == wanted or (mix and key.startswith(f"{wanted}/"))}
        if not found:
            raise InputError(
                f"No stored success is of the tenant {name!r}. The tenants are:\n"
                f"{_listing(counts)}\nWith --mix_tenants, a name stands for all those under it."
            )
        allowed |= found
    if others := set(earlier) - allowed:
        names = {key: name for name, key in keys.items()}
        listed = sorted({names.get(key, "one that is not in this memory") for key in others})
        raise InputError(
            "The weights that this round goes on from may have learned from another tenant:"
            f" {', '.join(listed[:_MAX_LISTED])}. Begin in another --workdir from other weights."
            " If each may see the others' data, name them all with --tenant, or give"
            " --mix_tenants alone."
        )
    return [lesson for lesson in lessons if keys[lesson.tenant] in allowed]


def _listing(counts: collections.Counter[str]) -> str:
    lines = [f"  {name}  ({count} queries)" for name, count in counts.most_common(_MAX_LISTED)]
    if len(counts) > _MAX_LISTED:
        lines.append(f"  and {len(counts) - _MAX_LISTED} more: see grpo-jax memory stats")
    return "\n".join(lines)
