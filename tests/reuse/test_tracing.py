import re

from hypothesis import given
from hypothesis import strategies as st

from grpo_jax.reuse.adapter import tracing
from grpo_jax.reuse.steps import whole

PIECES = st.text("ab1 .,", min_size=1, max_size=3)
CASED = st.text("iI\u0130\u0131sS\u00df\u03c2\u03a3 .", min_size=1, max_size=3)


@given(st.lists(PIECES, min_size=1, max_size=4, unique=True), st.data())
def test_text_is_split_at_whole_values_as_a_regex_would(values, data):
    text = "".join(data.draw(st.lists(st.sampled_from(values) | PIECES, max_size=8)))
    pattern = "|".join(sorted(map(re.escape, values), key=len, reverse=True))
    assert tracing._split(text, values, []) == re.split(f"({whole(pattern)})", text)


@given(st.lists(CASED, min_size=1, max_size=4), st.data())
def test_values_in_any_case_are_found_as_a_regex_would(values, data):
    text = "".join(data.draw(st.lists(st.sampled_from(values) | CASED, max_size=8)))
    folded = [value.casefold() for value in values]
    pattern = "|".join(sorted(map(re.escape, folded), key=len, reverse=True))
    assert tracing._split(text, [], folded) == re.split(f"({whole(f'(?i:{pattern})')})", text)
