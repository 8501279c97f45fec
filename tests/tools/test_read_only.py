import pytest

from grpo_jax.tools.read_only import looks_read_only


@pytest.mark.parametrize(
    ("name", "description", "reads"),
    [
        ("get_post", "", True),
        ("mcp__crm__listContacts", "", True),
        ("weather", "Returns the forecast for a city.", True),
        ("order_status", "Fetches an order. Cancel it with cancel_order.", True),
        ("weather", "", False),
        ("update_list", "Lists are replaced whole.", False),
        ("get_or_create_user", "", False),
        ("fetch_job", "Fetches the next job and marks it as taken.", False),
        ("fetch_job", "Removes the next job from the queue.", False),
        ("read_mail", "Returns a mail.\nMarks it as read.", False),
        ("check_in", "", False),
        ("query", "Takes any SQL.", False),
        ("return_items", "Return some items of an order.", False),
    ],
)
def test_only_a_tool_that_says_it_reads_looks_read_only(name, description, reads):
    assert looks_read_only(name, description) == reads
