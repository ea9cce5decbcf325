"""An OpenAI-compatible server on loopback, whose answers a test chooses."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def field_of(request):
    return request["response_format"]["json_schema"]["schema"]["required"][-1]


def reply_in(request):
    return request["messages"][-1]["content"].partition("<reply>\n")[2].rpartition("\n</reply>")[0]


def completion(text, finish_reason="stop"):
    return 200, {"choices": [{"message": {"role": "assistant", "content": text}, "finish_reason": finish_reason}]}


def verdict(request, score):
    return completion(json.dumps({"reasoning": "Because.", field_of(request): score}))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send("/v1/models", lambda: (200, {"data": [{"id": name} for name in self.server.models]}))

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        self._send("/v1/chat/completions", lambda: self.server.answer(request))

    def _send(self, path, answer):
        self.server.headers.append(dict(self.headers))
        status, body = answer() if self.path == path else (404, {"detail": "Not Found"})
        content = json.dumps(body).encode()
        self.send_response(status)
        for header in {"Content-Type": "application/json", "Content-Length": len(content), "Retry-After": 0.01}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def judge_server():
    """Set its `answer` and `models`. Until then, it gives a reply a point for each character."""
    with Server(("127.0.0.1", 0), Handler) as server:
        server.url, server.models = f"http://127.0.0.1:{server.server_port}/v1", ["grader"]
        server.requests, server.headers = [], []
        server.answer = lambda request: verdict(request, min(10, len(reply_in(request))))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
