import asyncio
import json
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest

from grpo_jax.testing import calling
from grpo_jax.tools import searxng
from grpo_jax.tools.searxng import SearxNG
from grpo_jax.tools.web import Page, SearchOutage, WebTools
from grpo_jax.types import InputError, Task


def results(*titles, **fields):
    found = [
        {"title": title, "url": f"https://{title}.example", "content": "."} for title in titles
    ]
    return {"results": found, **fields}


class Handler(BaseHTTPRequestHandler):
    """Gives the server's replies in turn, and the last one from then on."""

    def do_GET(self):
        self.server.requests.append(dict(parse_qsl(urlsplit(self.path).query)))
        replies = self.server.replies
        reply = replies.pop(0) if len(replies) > 1 else replies[0]
        if reply == "hang":
            time.sleep(0.5)
            return
        self.send_response(reply if isinstance(reply, int) else 200)
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        try:
            for _ in range(30 if reply == "trickle" else 0):
                self.wfile.write(b" ")
                time.sleep(0.03)
            self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(reply).encode())
        except ConnectionError:
            pass

    def log_message(self, *args):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr(searxng, "_BACKOFF", lambda state: 0.001)


def client(server, *replies, seconds=5.0):
    server.replies = list(replies)
    return SearxNG(f"http://127.0.0.1:{server.server_port}/", seconds=seconds)


def tool_result(engine, **arguments):
    async def call():
        async with WebTools(engine, max_hits=2).environment().open(Task("0", "")) as session:
            return await session.call(calling("search", **arguments).tool_calls[0])

    return asyncio.run(call())


@pytest.mark.parametrize(
    ("reply", "advice"),
    [
        (403, "Add json to search.formats"),
        (429, "Set server.limiter to false"),
        (302, "not followed"),
        (404, "status 404"),
        (b"<html>", "not SearXNG's JSON"),
        ({"results": "none"}, "not SearXNG's JSON"),
        (b" " * 5_000_000, "longer than"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_refusal_names_its_cause_once_and_is_not_tried_again(server, caplog, reply, advice):
    engine = client(server, reply)
    for _ in range(2):
        with pytest.raises(SearchOutage, match=advice):
            engine.search("owl", 1)
    assert len(server.requests) == 2
    assert sum(advice in record.getMessage() for record in caplog.records) == 1


def test_an_outage_is_told_apart_from_no_results_under_any_event_loop(server):
    failed = results(unresponsive_engines=[["bing", "timeout"]])
    engine = client(server, results(), failed)
    nothing, outage = tool_result(engine, words="owl"), tool_result(engine, words="owl")
    assert (nothing.content, nothing.is_error) == ("No page found.", False)
    assert (outage.content, outage.is_error) == ("Error: web search is down", True)
    assert len(server.requests) == 1 + 3


def test_passing_failures_are_tried_again_and_one_failed_engine_is_no_outage(server):
    partial = results("a", unresponsive_engines=[["bing", "timeout"]])
    engine = client(server, "hang", 503, partial, seconds=0.8)
    assert [page.title for page in engine.search("owl", 1)] == ["a"]


@pytest.mark.parametrize("reply", ["hang", "trickle"])
def test_a_slow_server_is_given_up_in_time(server, reply):
    started = time.monotonic()
    with pytest.raises(SearchOutage, match="in time"):
        client(server, reply, seconds=0.15).search("owl", 1)
    assert time.monotonic() - started < 0.8


def test_a_server_that_is_not_listening_is_an_outage():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(SearchOutage, match="cannot be reached"):
            SearxNG(f"http://127.0.0.1:{reserved.getsockname()[1]}").search("owl", 1)


def test_missing_and_null_fields_are_read(server):
    reply = {"results": [{"title": "Owl", "url": None}, {"content": "Text", "url": None}, {}]}
    assert client(server, reply).search("owl", 5) == [Page("Owl", "", ""), Page("", "", "Text")]


def test_query_syntax_is_sent_as_plain_words(server):
    engine = client(server, results())
    engine.search("!!g ?wp :fr <3 !:x\n!\u200b!y C++ a:b & 50%\ud800", 1)
    assert engine.search("!! :", 1) == []
    words = "g wp fr 3 x y C++ a:b & 50%"
    assert server.requests == [{"q": words, "format": "json", "pageno": "1"}]


def test_pages_are_fetched_until_there_are_enough_distinct_results(server):
    engine = client(server, results("a", "b", "c"), results("c", "d", "e"), results("f"))
    assert tool_result(engine, words="owl", page=2).content == "c | .\nd | ."
    assert [request["pageno"] for request in server.requests] == ["1", "2"]


def test_a_failed_later_page_is_an_outage_only_if_nothing_is_left_to_show(server):
    assert len(client(server, results("a"), 500).search("owl", 2)) == 1
    with pytest.raises(SearchOutage):
        client(server, results("a"), 500).search("owl", 2, skip=1)


def test_a_pages_text_cannot_pose_as_another_hit(server):
    reply = {"results": [{"title": "A | B", "content": "one\nC | two"}]}
    assert tool_result(client(server, reply), words="owl").content == "A / B | one C | two"


@pytest.mark.parametrize("url", ["localhost:8888", "ftp://host.example", "http://", "http://a:b"])
def test_a_malformed_address_is_refused(url):
    with pytest.raises(InputError, match="search URL"):
        SearxNG(url)


def test_answers_and_infoboxes_come_before_the_results(server):
    url = "https://oak.example"
    facts = [{"label": "Height", "value": "40 m"}, {"label": "Map", "image": {}}]
    reply = results(
        "oak",
        "ash",
        answers=[
            "42",
            {"answer": "A genus.", "url": url},
            {"translations": [{"text": "Eiche"}]},
            7,
        ],
        infoboxes=[
            {"infobox": "Oak", "content": "A tree.", "urls": [{"url": url}], "attributes": facts}
        ],
    )
    assert client(server, reply).search("oak", 9) == [
        Page("Answer", "", "42"),
        Page("Answer", url, "A genus."),
        Page("Answer", "", "Eiche"),
        Page("Oak", url, "A tree. Height: 40 m."),
        Page("ash", "https://ash.example", "."),
    ]


def test_an_infobox_alone_is_no_outage(server):
    box = {"infobox": "Oak", "id": None, "content": "A tree.", "attributes": None}
    reply = results(infoboxes=[box], unresponsive_engines=[["other", "timeout"]])
    assert client(server, reply).search("oak", 1) == [Page("Oak", "", "A tree.")]


@pytest.mark.parametrize(
    "url", ["ftp://me:hunter2@x", "http://me:hunter2/@x", "http://x/?k=hunter2"]
)
def test_a_bad_url_is_shown_without_its_secret(url):
    with pytest.raises(InputError) as raised:
        SearxNG(url)
    assert "hunter2" not in str(raised.value)
