import pytest

from grpo_jax.text import has_surrogates, masked, replace_surrogates


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://me:SECRET@host:8/v1", "https://***@host:8/v1"),
        ("https://SECRET@host", "https://***@host"),
        ("https://SECRET:x-oauth-basic@host/a", "https://***@host/a"),
        ("http://me:SE@CR/E#T?@host/v1", "http://***@host/v1"),
        ("http://:SECRET@[::1]:80/v1", "http://***@[::1]:80/v1"),
        ('http://me:SE"C <R>ET@host/v1', "http://***@host/v1"),
        ("http://me@corp.test:SEC/RET@host/v1", "http://***@host/v1"),
        ("http://h/?key=SEC'RET", "http://h/?key=***"),
        ("me:SECRET@host:80/v1", "***@host:80/v1"),
        ("localhost:80/v1?key=SECRET", "localhost:80/v1?key=***"),
        ("http://h?k=SECRET&api-version=2024-10-21", "http://h?k=***&api-version=2024-10-21"),
        ("http://h/#access_token=SE.CR,ET==", "http://h/#access_token=***"),
        ("http://h/?key=SEC;RET", "http://h/?key=***"),
        ("https://h/s/ZjQ4N2E5YmMtU0VDUkVUc2VjcmV0==/mcp", "https://h/s/***/mcp"),
        ("https://h/123e4567-e89b-12d3-a456-426614174000/sse", "https://h/***/sse"),
        ("db --url 'postgres://me:SECRET@db/x' -v", "db --url 'postgres://***@db/x' -v"),
        ("jdbc:sqlserver://db;password=SECRET", "jdbc:sqlserver://db;password=***"),
        ("http://a?t=SECRET;http://u:SECRET@b; tool", "http://a?t=***;http://***@b; tool"),
        ("http://a:90/x;http://u:SECRET@b", "http://a:90/x;http://***@b"),
        ("Cannot reach http://h/?key=SECRET: refused.", "Cannot reach http://h/?key=***: refused."),
        ("['http://h?key=SECRET', 'b']", "['http://h?key=***', 'b']"),
    ],
)
def test_secrets_in_urls_are_masked(text, expected):
    assert masked(text) == expected
    assert masked(expected) == expected


@pytest.mark.parametrize(
    "text",
    [
        "http://127.0.0.1:8000/v1",
        "http://[::1]:8000/users/ann@example.com",
        "https://x.openai.azure.com/openai/deployments/gpt-4o-mini-2024-07-18?api-version=1",
        "https://abcdefghij0123456789abcd.example.com/v1",
        "gs://bucket/runs/0123456789abcdef0123456789abcdef",
        "npx -y @scope/server@latest",
        "Write to ann@example.com. Is x=1?",
        "random:tiny",
        "Cannot reach http://host: tell ann@example.com, or try http://host:80 as bo@example.com.",
    ],
)
def test_other_text_is_unchanged(text):
    assert masked(text) == text


def test_only_lone_surrogates_are_replaced():
    cut = "caf\u00e9 \U0001f600 \ud83d and \udc80"
    assert has_surrogates(cut)
    assert replace_surrogates(cut) == "caf\u00e9 \U0001f600 ? and ?"
    assert not has_surrogates(replace_surrogates(cut))
