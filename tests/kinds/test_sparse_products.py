"""Sparse matrices are traced as their indices and values, and any other use of one is fenced."""

import pytest
import torch
from harness import agree, agree_over_time, assert_one_graph, repairs_of, tensors
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def matrix(rows=5, columns=5, density=0.4):
    return (torch.randn(rows, columns) * (torch.rand(rows, columns) < density)).to_sparse()


class Graph(nn.Module):
    def __init__(self, use, layout=lambda links: links):
        super().__init__()
        self.use, self.links, self.inner = use, layout(matrix()), nn.Linear(3, 3)

    def forward(self, x):
        x = self.inner(x).tanh().sin()
        x = self.use(self.links, x)
        return x.cos().exp() * 2


PRODUCTS = {
    "sparse.mm": torch.sparse.mm,
    "mm": lambda a, x: torch.mm(a, x),
    "spmm": lambda a, x: torch.spmm(a, x),
    "operator": lambda a, x: a @ (a @ x),
    "method": lambda a, x: a.matmul(x) / a.size(0),
    "vector": lambda a, x: torch.mv(a, x[:, 0]),
    "transposed": lambda a, x: a.t() @ x,
    "asked": lambda a, x: a @ x if a.is_sparse and torch.is_tensor(a) and a.layout == torch.sparse_coo else x,
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_product_is_one_graph(name):
    assert_one_graph(agree(lambda: Graph(PRODUCTS[name]), tensors((5, 3), rounds=4), train=True))


def test_compressed_rows():
    make = lambda: Graph(torch.sparse.mm, torch.Tensor.to_sparse_csr)  # noqa: E731
    assert_one_graph(agree(make, tensors((5, 3), rounds=4), train=True, backend="aot_eager"))


OTHER_USES = {
    "scaled": lambda a, x: (a * 2) @ x,
    "dense": lambda a, x: a.to_dense() @ x,
    "on the right": lambda a, x: x.T @ a,
    "summed": lambda a, x: x * torch.sparse.sum(a),
    "changed": lambda a, x: a.mul_(0.5) @ x,
    "looked up": lambda a, x: a @ x if getattr(a, "is_sparse", False) else x,
    "reduced": lambda a, x: torch.sparse.mm(a.to_sparse_csr(), x, "amax"),
}


@pytest.mark.parametrize("name", OTHER_USES)
def test_other_use_is_fenced(name):
    assert "fence" in repairs_of(agree(lambda: Graph(OTHER_USES[name]), tensors((5, 3), rounds=5)))


CHANGES = {
    "values": lambda model: model.links.mul_(2),
    "entries": lambda model: model.links.add_(matrix()),
    "through data": lambda model: setattr(model.links, "data", matrix()),
    "replaced": lambda model: setattr(model, "links", matrix()),
    "taller": lambda model: setattr(model, "links", matrix(rows=7)),
    "empty": lambda model: setattr(model, "links", matrix(density=0)),
    "layout": lambda model: setattr(model, "links", matrix().to_sparse_csr()),
    "dense": lambda model: setattr(model, "links", torch.randn(5, 5)),
    "trained": lambda model: model.links.requires_grad_(),
}


@pytest.mark.parametrize("name", CHANGES)
def test_matrix_changes_after_warm_up(name):
    def make(compile):
        model = Graph(lambda a, x: a @ x)
        compiled = compile(model)

        def step(number, is_late):
            if is_late:
                CHANGES[name](model)
            result = compiled(torch.randn(5, 3))
            result.sum().backward()
            return result.detach(), None if model.links.grad is None else model.links.grad.to_dense()

        return step

    agree_over_time(make, calls=8, late=4)


def weighted(x, indices):
    weights = (x[indices[0]] * x[indices[1]]).sum(1).sigmoid()
    return torch.sparse.mm(torch.sparse_coo_tensor(indices, weights, (len(x), len(x))), x).tanh()


def test_matrix_that_the_call_makes_with_repeated_entries():
    calls = [(torch.randn(n, 3, requires_grad=True), torch.randint(n, (2, 5 * n))) for n in (4, 4, 5, 6, 7, 5)]
    assert_one_graph(agree(lambda: weighted, calls, train=True, backend="aot_eager"))


def test_matrix_that_is_returned_stays_sparse():
    def program(x):
        links = torch.sparse_coo_tensor(torch.arange(3).repeat(2, 1), x[0].sin().cos().exp(), (3, 3))
        return links, (links @ x).sin().cos()

    assert "fence" in repairs_of(agree(lambda: program, tensors((3, 3), rounds=5)))


def test_values_that_change_under_the_matrix():
    def program(x):
        values = x[0].sin().cos().exp()
        links = torch.sparse_coo_tensor(torch.arange(3).repeat(2, 1), values, (3, 3)).coalesce()
        values.mul_(2)
        y = links @ x
        return y.sin().cos().exp()

    assert "restructure" not in repairs_of(agree(lambda: program, tensors((3, 3), rounds=5)))


@pytest.mark.parametrize("is_coalesced", [False, True])
@pytest.mark.parametrize("method", ["t", "coalesce"])
def test_a_write_to_the_values_reaches_a_matrix_only_if_it_does_in_eager(method, is_coalesced):
    def program(links, values, change, x):
        links = getattr(links, method)()
        values.add_(change)
        return (links @ x.sin()) * 2

    def make(compile):
        compiled = compile(program)

        def step(number, is_late):
            values, places = torch.tensor([1.0, 2.0, 3.0]), torch.tensor([[0, 1, 1], [1, 0, 1]])
            links = torch.sparse_coo_tensor(places, values, (2, 2), is_coalesced=is_coalesced)
            return compiled(links, values, torch.tensor(float(is_late)), torch.ones(2, 2))

        return step

    assert "restructure" in repairs_of(agree_over_time(make))


def test_merged_entries_times_infinity():
    def make(compile):
        compiled = compile(lambda links, x: (links.coalesce() @ x.log()) * 2)
        links = torch.sparse_coo_tensor(torch.tensor([[0, 0, 1], [0, 0, 1]]), torch.tensor([2.0, -1.0, 3.0]), (2, 2))
        return lambda number, is_late: compiled(links, torch.full((2, 1), 0.0 if is_late else 2.0))

    assert "restructure" in repairs_of(agree_over_time(make))
