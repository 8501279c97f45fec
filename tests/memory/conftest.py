from tests.postgres import place  # noqa: F401
