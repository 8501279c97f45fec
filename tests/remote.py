"""An OpenAI-compatible server on loopback, which says what a function of the request says.

The function returns a text, the fields of a message, or a status and a body.
"""

import contextlib
import http.server
import json
import threading


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body)
        said = self.server.reply(body["messages"])
        if isinstance(said, tuple):
            return self._send(*said)
        choice = {
            "message": {"role": "assistant"}
            | ({"content": said} if isinstance(said, str) else said)
        }
        usage = {"prompt_tokens": 100, "completion_tokens": 10}
        reply = {"id": f"r{len(self.server.requests)}", "choices": [choice], "usage": usage}
        return self._send(200, reply)

    def _send(self, status, reply):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 64


@contextlib.contextmanager
def remote_model(reply):
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.requests, server.reply = [], reply
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
