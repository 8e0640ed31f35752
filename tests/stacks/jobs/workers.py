"""Worker processes that are handed a compiled module, or compile their own."""

import multiprocessing
import sys

import torch
from both_ways import BACKEND, both_ways
from torch import nn

import torchweld


class Model(nn.Linear):
    def forward(self, x):
        y = super().forward(x).tanh()
        return y * 2 if y.isfinite().all() else y


def serve(model, compiled, answers):
    torch.manual_seed(1)
    own = torch.compile(Model(4, 4), backend=BACKEND) if compiled else Model(4, 4)
    results = [each(torch.randn(rows, 4)).tolist() for rows in (2, 2, 2, 3, 5, 7, 7) for each in (model, own)]
    if compiled:
        assert [torchweld.report(each).to_dict()["graphs_per_call"] for each in (model, own)] == [1, 1]
    answers.send(results)


def work(compiled):
    model = torch.compile(Model(4, 4), backend=BACKEND) if compiled else Model(4, 4)
    results = [model(torch.randn(2, 4)).tolist() for _ in range(3)]
    context = multiprocessing.get_context(sys.argv[1])
    ours, theirs = context.Pipe(duplex=False)
    worker = context.Process(target=serve, args=(model, compiled, theirs), daemon=True)
    worker.start()
    theirs.close()
    results.append(ours.recv())
    worker.join()
    return results, worker.exitcode, model(torch.randn(2, 4)).tolist()


if __name__ == "__main__":
    both_ways(work)
