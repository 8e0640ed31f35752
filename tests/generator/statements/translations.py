"""What restructure says in other words: sparse and packed layouts, custom rules, legacy calls and type checks."""

from generator.changes import Change, assignment
from generator.statements.statement import Statement

_RULES = """
SLOPE = 2.0

class Surrogate(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.tanh()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)
        ctx.save_for_forward(output)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()

    @staticmethod
    def jvp(ctx, tangent):
        return tangent * SLOPE
"""

STATEMENTS = (
    Statement(
        "sparse product",
        "$v = ($net.links @ $u.T).T",
        setup="net.links = torch.randn(4, 4).relu().to_sparse()",
        changes=(
            Change("net.links.mul_(0.5)"),
            Change("net.links.add_(torch.eye(4).to_sparse())"),
            Change("net.links = net.links.to_dense()", "net.links = net.links.to_sparse()"),
        ),
    ),
    Statement(
        "sparse matrix made in the call",
        "$v = (torch.sparse_coo_tensor(edges, $u[0].cos(), (4, 4)) @ $u.T).T",
        setup="edges = torch.tensor([[0, 0, 2, 3], [1, 1, 3, 0]])",
        changes=(Change("edges[0, 0] = 1"),),
    ),
    Statement(
        "packed sequence",
        """
        packed = nn.utils.rnn.pack_padded_sequence($u.T[:2, :, None], lengths, True, False)
        $v = $u + nn.utils.rnn.pad_packed_sequence($net.reader(packed)[0])[0].mean()
        """,
        setup="net.reader, lengths = nn.RNN(1, 2), torch.tensor([1, 3])",
        changes=(assignment("lengths[1]", 2, 3),),
        is_costly=True,
    ),
    Statement("jvp rule that is not used", "$v = Surrogate.apply($u)", setup=_RULES),
    Statement(
        "rules under a transform",
        "$v = torch.func.jvp(Inner.apply, ($u,), ($u.sin(),))[1]",
        setup=_RULES.replace("Surrogate", "Inner").replace("SLOPE", "STEEPNESS"),
        changes=(assignment("globals()['STEEPNESS']", 3.0, 2.0),),
    ),
    Statement("legacy variable", "$v = $u * torch.autograd.Variable($u.cos())"),
    Statement(
        "instance check",
        "$v = $u.sin() if isinstance($u, Short) else $u.cos()",
        setup="""
        class Checking(type):
            def __instancecheck__(cls, value):
                return value.shape[0] <= cls.most

        class Short(metaclass=Checking):
            most = 4
        """,
        changes=(assignment("Short.most", 2, 4),),
    ),
    Statement(
        "shuffled columns",
        "order = list(columns)\nrandom.shuffle(order)\n$v = $u[:, order]",
        setup="columns = [0, 1, 2, 3]",
        changes=(assignment("columns[0]", -1, 0),),
    ),
    Statement(
        "rejection sampler",
        """
        noise, pending = torch.zeros(4), torch.ones(4, dtype=torch.bool)
        while pending.any():
            proposal = torch.randn(4)
            accepted = pending & (proposal.abs() < 1)
            if accepted.any():
                noise, pending = torch.where(accepted, proposal, noise), pending & ~accepted
        $v = $u + noise
        """,
        is_costly=True,
    ),
)
