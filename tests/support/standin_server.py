"""A server that misbehaves on request. As a program it answers to vLLM's and llama-server's --port."""

import itertools
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

WORDS = ["The", " capital", " of", " France", " is", " Paris", "."]
NEVER_READY = "/loading"


class Server(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self, dialect="openai", garble_every=0, key=None, error=None, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.dialect, self.garble_every, self.key, self.error = dialect, garble_every, key, error
        self.url, self.count = f"http://127.0.0.1:{self.server_port}", itertools.count(1)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def do_GET(self):
        if self.path == NEVER_READY:
            return self.reply(503, {})
        if self.server.key and self.headers["Authorization"] != f"Bearer {self.server.key}":
            return self.reply(401, {"error": f"bad key {self.headers['Authorization']}"})
        return self.reply(200, {"data": [{"id": "served"}]}) if self.server.dialect == "openai" else self.reply(404, {})

    def do_POST(self):
        server = self.server
        self.rfile.read(int(self.headers["Content-Length"]))
        if self.path != {"openai": "/v1/chat/completions", "tgi": "/generate"}[server.dialect]:
            return self.reply(404, {})
        if server.error:
            return self.reply(500, {"error": server.error})
        garbled = server.garble_every and next(server.count) % server.garble_every == 0
        words = ["!"] * 12 if garbled else WORDS
        if server.dialect == "tgi":
            tokens = [{"id": word, "logprob": None if garbled else -0.3} for word in words]
            return self.reply(200, {"generated_text": "".join(words), "details": {"tokens": tokens}})
        return self.reply(200, {"choices": [{"message": {"content": "".join(words)}}]})


if __name__ == "__main__":
    Server(port=int(sys.argv[sys.argv.index("--port") + 1])).serve_forever()
