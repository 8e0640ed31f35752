"""An HTTP server with a thread for each request, under load before and after freeze."""

import http.client
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from both_ways import BACKEND, both_ways
from torch import nn

import torchweld


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(16, 8), nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 2))
        self.lock, self.served = threading.Lock(), 0

    def forward(self, ids):
        if (ids >= 16).any():
            raise ValueError("unknown token")
        with self.lock:
            self.served += 1
        scores = self.head(self.embedding(ids)).mean(0)
        return scores.softmax(0) if ids[0] % 8 else -scores


def work(compiled):
    original = Model().eval()
    model = torch.compile(original, backend=BACKEND) if compiled else original

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            try:
                with torch.inference_mode():
                    answer = model(torch.tensor(json.loads(self.path[1:]))).tolist()
            except ValueError as error:
                answer = str(error)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        def log_message(self, *message):
            pass

    def ask(ids):
        connection = http.client.HTTPConnection("127.0.0.1", server.server_port, timeout=300)
        connection.request("GET", "/" + ",".join(map(str, ids)).join("[]"))
        return json.loads(connection.getresponse().read())

    def load(count, shortest, clients):
        requests = [[(n + at) % 16 + 16 * (n % 50 == 49) for at in range(shortest + n % 5)] for n in range(count)]
        with ThreadPoolExecutor(clients) as pool:
            return list(pool.map(ask, requests))

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        answers = [load(200, 2, 4) for _ in range(4)] + load(20, 2, 1)
        if compiled:
            torchweld.freeze(model)
            (before,) = torchweld.report(model).summaries
        answers += load(400, 1, 4) + load(3, 2, 1)
        server.shutdown()
    if compiled:
        (after,) = torchweld.report(model).summaries
        assert after.traces == before.traces and after.frozen
    return answers, original.served


both_ways(work)
