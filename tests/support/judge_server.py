"""An OpenAI-compatible server that can be told to stall, shed load, answer junk or die."""

import json
import math
import threading
import time
import zlib
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_PROBE_QUESTIONS = ("Is this image red?", "Is snow white?")


def completion(text, probabilities=None):
    """Returns a chat completion with this text, and with these probabilities for its first token."""
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "length"}
    if probabilities:
        candidates = [{"token": token, "logprob": math.log(value)} for token, value in probabilities.items()]
        choice["logprobs"] = {"content": [{"token": text, "logprob": 0, "top_logprobs": candidates}]}
    return {"model": "judge", "choices": [choice], "usage": {"prompt_tokens": 100, "completion_tokens": 1}}


def arbitrary_opinion(text):
    """Gives every usual answer a probability that depends only on the question."""
    weights = {token: 1 + zlib.crc32(f"{token}{text}".encode()) % 100 for token in ["Yes", "No", *"12345ABCDE"]}
    return {token: weight / sum(weights.values()) for token, weight in weights.items()}


def question_text(request):
    content = request["messages"][-1]["content"]
    return content if isinstance(content, str) else content[-1]["text"]


class JudgeServer(ThreadingHTTPServer):
    """Answers with `opinion(question's text)`, a dict of probabilities by token.

    Set `fault` to a function of the handler to spoil the calls that follow. The probe's calls are never spoiled, and
    are not among `requests`.
    """

    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, opinion=arbitrary_opinion, latency=0.0, refuses=(), models=("judge",), port=0, host="127.0.0.1"):
        super().__init__((host, port), _Handler)
        self.url = f"http://{host}:{self.server_port}/v1"
        self.opinion = opinion
        self.latency = latency
        self.refuses = refuses
        self.models = [{"id": name} for name in models]
        self.fault = None
        self.requests = []
        self.headers_seen = []
        self.most_in_flight = 0
        self.busy_seconds = 0.0
        self.is_dead = False
        self._in_flight = 0
        self._lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.die()

    def die(self):
        """Refuses new connections, and drops those that are open."""
        self.is_dead = True
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Prints nothing, since a client that has given up on a call is expected."""

    def take_time(self):
        with self._lock:
            self._in_flight += 1
            self.most_in_flight = max(self.most_in_flight, self._in_flight)
        time.sleep(self.latency)
        with self._lock:
            self._in_flight -= 1
            self.busy_seconds += self.latency


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.headers_seen.append(self.headers)
        self.reply(200, {"data": self.server.models})

    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.headers_seen.append(self.headers)
        if server.is_dead:
            return self.hang_up()
        refused = [field for field in server.refuses if field in request]
        if refused:
            return self.reply(400, {"error": {"message": f"Unknown field {refused[0]}"}})

        text = question_text(request)
        if text.startswith(_PROBE_QUESTIONS):
            probabilities = {"Yes": 0.9, "No": 0.1}
        else:
            server.requests.append(request)
            if server.fault:
                return server.fault(self)
            server.take_time()
            probabilities = server.opinion(text)
        likeliest = max(probabilities, key=probabilities.get)
        return self.reply(200, completion(likeliest, probabilities if request.get("logprobs") else None))

    def reply(self, status, body, **headers):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(content), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(content)

    def hang_up(self):
        self.close_connection = True

    def trickle(self):
        """Sends a reply that never ends, a byte at a time."""
        self.send_response(200)
        self.send_header("Content-Length", "100000")
        self.end_headers()
        with suppress(OSError):
            while not self.server.is_dead:
                self.wfile.write(b" ")
                time.sleep(0.02)

    def log_message(self, *_):
        pass
