"""A server that misbehaves on request. As a program it answers to vLLM's and llama-server's --port."""

import itertools
import json
import os
import re
import sys
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOPICS = ("puppy|dog", "Stock|Shares", "cooked|meal", "rain|weather", "laptop|computer", "team|football")
NEVER_READY = "/loading"
ROUTES = {
    "openai": "/v1/chat/completions",
    "tgi": "/generate",
    "embedder": "/v1/embeddings",
    "reranker": "/v1/rerank",
    "sglang-reranker": "/v1/rerank",
    "classifier": "/classify",
    "reward": "/pooling",
    "transcriber": "/v1/audio/transcriptions",
    "unheard-of": "/v1/images/generations",
}


def sound_answer(prompt):
    """Goes on with a list, as a model would. Any other prompt gets an answer of its own."""
    if listed := re.search(r"The list: (.*?)\.", prompt):
        return ", " + ", ".join(listed[1].split(", ")[len(listed[1].split(", ")) // 2 :])
    return "The capital of France is Paris." if "France" in prompt else f"That took {len(prompt)} letters to say."


def prompt_in(request):
    said = " ".join(message["content"] for message in request.get("messages", ()))
    return said or request.get("inputs") or request.get("input") or "".join(request.get("documents", ()))


def without_generating(dialect, garbled, text):
    score = None if garbled else 0.9 if "Paris" in text else zlib.crc32(text.encode()) / 2**33
    topic = next((number for number, word in enumerate(TOPICS) if re.search(word, text)), len(TOPICS))
    return {
        "embedder": {"data": [{"embedding": [score and score / 10, *(float(n == topic) for n in range(7))]}]},
        "reranker": {"results": [{"index": 0, "relevance_score": score}], "usage": {"total_tokens": 20}},
        "sglang-reranker": [{"index": 0, "score": score if score in (None, 0.9) else 0.0}],
        "classifier": {"data": [{"index": 0, "label": "calm", "probs": [score, 0.75], "num_classes": 2}]},
        "reward": {"data": [{"index": 0, "data": [[score], [1.5]]}]},
        "transcriber": {"text": "!" * 400 if garbled else " \u266a" * 20},
    }.get(dialect)


class Server(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self, dialect="openai", garble_every=0, key=None, error=None, port=0, lists_routes=False):
        super().__init__(("127.0.0.1", port), Handler)
        self.dialect, self.garble_every, self.key, self.error = dialect, garble_every, key, error
        self.url, self.count = f"http://127.0.0.1:{self.server_port}", itertools.count(1)
        self.lists_routes, self.posted = lists_routes, []
        self.say = lambda prompt, tokens: sound_answer(prompt)  # a text, or a chat's whole message
        self.instead = lambda path, body: None  # gives a raw reply, or a function that gives its pieces

    def handle_error(self, request, client_address):
        pass  # clients hang up early on purpose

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

    def misbehaves(self, body=b""):
        reply = self.server.instead(self.path, body)
        for piece in reply() if callable(reply) else [reply or b""]:
            self.wfile.write(piece)
        return reply is not None

    def do_GET(self):
        if self.misbehaves():
            return None
        if self.path == "/openapi.json" and self.server.lists_routes:
            return self.reply(200, {"paths": {"/health": {"get": {}}, ROUTES[self.server.dialect]: {"post": {}}}})
        if self.path == NEVER_READY:
            return self.reply(503, {})
        if self.server.key and self.headers["Authorization"] != f"Bearer {self.server.key}":
            return self.reply(401, {"error": f"bad key {self.headers['Authorization']}"})
        return self.reply(200, {"data": [{"id": "served"}]}) if self.server.dialect == "openai" else self.reply(404, {})

    def do_POST(self):
        server = self.server
        body = self.rfile.read(int(self.headers["Content-Length"]))
        server.posted.append((self.path, body))
        if self.misbehaves(body):
            return None
        if self.path != ROUTES[server.dialect]:
            return self.reply(404, {})
        if server.error:
            return self.reply(500, {"error": server.error})
        garbled = server.garble_every and next(server.count) % server.garble_every == 0
        request = {} if server.dialect == "transcriber" else json.loads(body)
        if answer := without_generating(server.dialect, garbled, prompt_in(request)):
            return self.reply(200, answer)
        text = "!" * 12 if garbled else server.say(prompt_in(request), request.get("max_tokens"))
        if server.dialect == "tgi":
            tokens = [{"id": word, "logprob": None if garbled else -0.3} for word in re.findall(r"\w+|\S", text)]
            return self.reply(200, {"generated_text": text, "details": {"tokens": tokens}})
        return self.reply(200, {"choices": [{"message": text if isinstance(text, dict) else {"content": text}}]})


if __name__ == "__main__":
    port = int(sys.argv[sys.argv.index("--port") + 1])
    Server(os.environ.get("DIALECT", "openai"), port=port).serve_forever()
