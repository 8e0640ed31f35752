"""What a call reads without being given it: hooks, the environment, classes and globals."""

from generator.changes import Change, assignment
from generator.statements.statement import Statement

_DOUBLE_TANH = "lambda module, args, output: output * 2 if type(module) is nn.Tanh else None"

STATEMENTS = (
    Statement(
        "global hook",
        "$v = $net.squash($u)",
        setup="net.squash = nn.Tanh()",
        changes=(
            Change(
                f"handle = cleanup.enter_context(nn.modules.module.register_module_forward_hook({_DOUBLE_TANH}))",
                "handle.remove()",
            ),
        ),
    ),
    Statement(
        "layer",
        "$v = $net.layer($u)",
        setup="net.layer = nn.Linear(4, 4)\nevery_call.append(net.layer.zero_grad)",
        changes=(
            Change("handle = net.layer.register_forward_hook(lambda module, args, y: y * 2)", "handle.remove()"),
            Change("handle = net.layer.register_forward_pre_hook(lambda module, args: -args[0])", "handle.remove()"),
            Change("net.layer.forward = torch.sin", "del net.layer.forward"),
            Change("vars(net)['layer'] = nn.Tanh()", "del vars(net)['layer']"),
            Change("nn.utils.parametrize.register_parametrization(net.layer, 'weight', nn.Tanh())"),
            Change("net.layer = nn.Sigmoid()"),
        ),
    ),
    Statement(
        "environment",
        "$v = $u * float(os.environ.get('GENERATED_SCALE', '1'))",
        setup="import os\ncleanup.callback(os.environ.pop, 'GENERATED_SCALE', None)",
        changes=(Change("os.environ['GENERATED_SCALE'] = '2'", "del os.environ['GENERATED_SCALE']"),),
    ),
    Statement(
        "getenv",
        "$v = $u + (1 if os.getenv('GENERATED_FLAG') else 0)",
        setup="import os\ncleanup.callback(os.environ.pop, 'GENERATED_FLAG', None)",
        changes=(Change("os.environ['GENERATED_FLAG'] = '1'", "del os.environ['GENERATED_FLAG']"),),
    ),
    Statement(
        "patched module class",
        "$v = $net.block($u)",
        setup="""
        class Block(nn.Module):
            def forward(self, values):
                return self.activate(values)
            def activate(self, values):
                return values.sin()
        net.block = Block()
        """,
        changes=(
            Change("Block.forward = lambda self, values: values.cos()"),
            Change("Block.activate = lambda self, values: values.cos()"),
            Change("net.block.activate = torch.cos", "del net.block.activate"),
        ),
    ),
    Statement(
        "patched class",
        "$v = scaler.apply($u)",
        setup="""
        class Scaler:
            factor = 0.5
            def apply(self, values):
                return values * self.factor
        scaler = Scaler()
        """,
        changes=(
            Change("Scaler.apply = lambda self, values: values + 1"),
            assignment("Scaler.factor", 2.0, 0.5),
            Change("scaler.factor = 2.0", "del scaler.factor"),
            Change("Scaler.factor = property(lambda self: 3.0)"),
        ),
    ),
    Statement(
        "global function",
        "$v = shift($u)",
        setup="def shift(values, by=1):\n    return values + by",
        changes=(
            Change("globals()['shift'] = torch.cos"),
            assignment("shift.__defaults__", "(2,)", "(1,)"),
            Change("shift.__code__ = (lambda values, by=1: values - by).__code__"),
        ),
    ),
)
