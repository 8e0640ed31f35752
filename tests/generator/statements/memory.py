"""Aliases, writes in place, strides and tensor subclasses."""

from functools import partial

from generator.changes import HIGH, LOW, TRANSPOSED, Change
from generator.statements.statement import Statement

Functionalized = partial(Statement, needs_functionalization=True)
# Eager refuses the backward through a saved tensor that was overwritten, and a compiled graph need not.
Overwriting = partial(Functionalized, training=False)

STATEMENTS = (
    Statement("alias", "$v = $u"),
    Statement("alias of the argument", "b = x if $s > 0.3 else x.flip(0)", changes=(LOW,)),
    Statement("view if contiguous", "$v = $u.view(-1, 4) if $u.is_contiguous() else $u * 2", changes=(TRANSPOSED,)),
    Overwriting("scale in place", "$v.mul_(0.5)"),
    Overwriting("assign a row", "$v[0] = $u[-1] * 2"),
    Overwriting("write the argument", "x.add_(0.25)", changes=(TRANSPOSED,)),
    Overwriting("write before a branch", "x.mul_(0.5)\nif $s > 0.3:\n    $v = $u + x", changes=(LOW,)),
    Overwriting(
        "argument that is a buffer",
        "$net.store.add_(0.25)\nif $s > 0.3:\n    $v = $u + x.sin()",
        setup="net.register_buffer('store', torch.zeros(8, 4))",
        changes=(Change("feed.layout = lambda x: net.store[: len(x)]", "feed.layout = torch.clone"),),
    ),
    Statement(
        "running mean",
        "$net.mean.lerp_($u.detach().mean(0), 0.5)\n$v = $u + $net.mean.tanh()",
        setup="net.register_buffer('mean', torch.zeros(4))",
        changes=(Change("net.mean = torch.ones(4)"),),
    ),
    Functionalized(
        "parameters that share memory",
        "with torch.no_grad():\n    $net.left.neg_()\nif $s > 0.3:\n    $v = $u + $net.right",
        setup="net.left, net.right = nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(4))",
        changes=(Change("net.right.data = net.left.data", "net.right.data = net.left.data.clone()"),),
    ),
    Functionalized(
        "strides that Python reads",
        "turned = ($u.t() * 2 + 1).sin().t().contiguous().t()\n$v = by_strides(turned)",
        setup="""
        @torch.compiler.disable
        def by_strides(turned):
            return turned.t().view(-1).view(-1, 4) + turned.stride(1)
        """,
        changes=(TRANSPOSED,),
    ),
    Functionalized(
        "strides of a concatenation",
        "padded = torch.cat([$u.t(), x.t()]).sin().flip(0) * 2\n$v = $u + stride_of(padded)",
        setup="@torch.compiler.disable\ndef stride_of(values):\n    return torch.tensor(values.stride(0) / 4)",
        changes=(TRANSPOSED,),
    ),
    Statement(
        "subclass that clamps",
        "$v = $u + torch.mul(clamping, $s)",
        setup="""
        import zlib
        class Clamping(torch.Tensor):
            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                with torch._C.DisableTorchFunctionSubclass():
                    result = function(*args, **(kwargs or {}))
                    return result.clamp(max=2) if function is torch.mul and zlib.crc32(b'a') else result
        clamping = torch.ones(4).as_subclass(Clamping)
        """,
        changes=(HIGH,),
    ),
)
