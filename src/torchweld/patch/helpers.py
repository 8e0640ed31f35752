"""The functions that a patch adds to a file, as text. In eager each does just what the code that it wraps did."""

ASSUME = '''\
def _assume(condition, expected, message):
    """Under torch.compile, take one path of a branch on a tensor and raise if a call needs the other."""
    if not torch.compiler.is_dynamo_compiling() or not hasattr(condition, "dtype"):
        return condition
    # On the CPU, because an assertion that fails on a GPU ruins its context.
    torch._assert_async((torch.as_tensor(condition).bool() == expected).cpu(), message)
    return expected
'''

ASSUME_SCALAR = '''\
def _assume_scalar(condition, expected):
    """Under torch.compile, fix a truth that comes from a tensor's values and raise if a call brings the other."""
    if not torch.compiler.is_dynamo_compiling() or not isinstance(condition, bool):
        return condition
    shapes = torch.fx.experimental.symbolic_shapes
    outcome = shapes.guard_or_true(condition) if expected else shapes.guard_or_false(condition)
    torch._check(condition if outcome else torch.sym_not(condition))
    return outcome
'''

ASSUME_SIZE = '''\
def _assume_size(value, holds):
    """Tell torch.compile a fact about a number that depends on the data. A call that breaks it raises."""
    if torch.compiler.is_dynamo_compiling():
        torch._check(holds(value))
    return value
'''

EAGER_ONLY = '''\
def _eager_only(function):
    """A graph cannot print, log or warn, so under torch.compile the call does nothing."""
    return (lambda *args, **kwargs: None) if torch.compiler.is_dynamo_compiling() else function
'''

EAGER_LOCK = '''\
def _eager_lock(lock):
    """A graph cannot take a lock, so under torch.compile it is not held."""
    if not torch.compiler.is_dynamo_compiling():
        return lock
    import contextlib

    return contextlib.nullcontext(True)
'''

WITH_DYNAMO_SETTINGS = '''\
def _with_dynamo_settings(compiled, **settings):
    """Switch Dynamo's settings for the calls of one compiled module or function."""
    import functools

    is_module = isinstance(compiled, torch.nn.Module)
    function = compiled.forward if is_module else compiled

    @functools.wraps(function)
    def call(*args, **kwargs):
        with torch._dynamo.config.patch(settings):
            return function(*args, **kwargs)

    if not is_module:
        return call
    compiled.forward = call
    return compiled
'''

COND = '''\
def _cond(condition, then, otherwise, *values):
    """An if statement. Under torch.compile the graph holds both paths."""
    if not torch.compiler.is_dynamo_compiling() or not isinstance(condition, torch.Tensor):
        return then(*values) if condition else otherwise(*values)

    def copies(results):
        return tuple(r.clone(memory_format=torch.contiguous_format) if torch.is_tensor(r) else r for r in results)

    paths = lambda: copies(then(*values)), lambda: copies(otherwise(*values))
    return torch.cond(condition.reshape(()) != 0, *paths, ())
'''

EITHER = '''\
def _either(then, condition, otherwise):
    """A conditional expression. Under torch.compile the graph holds both paths."""
    if not torch.compiler.is_dynamo_compiling() or not isinstance(condition, torch.Tensor):
        return then() if condition else otherwise()
    return torch.cond(condition.reshape(()) != 0, lambda: then().clone(), lambda: otherwise().clone(), ())
'''

WHILE_LOOP = '''\
def _while_loop(test, body, *values):
    """A while statement. Under torch.compile the graph holds the loop."""
    if not torch.compiler.is_dynamo_compiling():
        while test(*values):
            values = body(*values)
        return values

    def copies(results):
        return tuple(r.clone(memory_format=torch.contiguous_format) if torch.is_tensor(r) else r for r in results)

    return torch.while_loop(lambda *v: test(*v).reshape(()) != 0, lambda *v: copies(body(*v)), copies(values))
'''

ITEM_AT = '''\
def _item_at(table, index):
    """table[index]. Under torch.compile a scalar tensor gathers its item, and is not read into Python."""
    if torch.compiler.is_dynamo_compiling() and torch.is_tensor(table) and torch.is_tensor(index):
        if index.dim() == 0 and index.dtype in (torch.int64, torch.int32):
            return table[index.reshape(1)].squeeze(0)
    return table[index]
'''

ROW_AT = '''\
def _row_at(table, index):
    """table[index]. Under torch.compile a scalar tensor selects its row as a symbol, whatever its value."""
    if torch.compiler.is_dynamo_compiling() and torch.is_tensor(table) and torch.is_tensor(index):
        if index.dim() == 0 and index.dtype in (torch.int64, torch.int32):
            return torch.select(table, 0, index.item())
    return table[index]
'''

AS_NUMBERS = '''\
def _as_numbers(items):
    """Under torch.compile, read the scalar tensors of a list or tuple as numbers, so that it can be compared."""
    if not torch.compiler.is_dynamo_compiling() or type(items) not in (list, tuple):
        return items
    return type(items)([item.item() if torch.is_tensor(item) and item.dim() == 0 else item for item in items])
'''

DIVIDE_SIZES = '''\
def _divide_sizes(size, divisor, *, rounding_mode):
    """torch.div. Under torch.compile two sizes give a size, not a tensor."""
    if torch.compiler.is_dynamo_compiling() and isinstance(size, int) and isinstance(divisor, int):
        if rounding_mode == "floor" or (rounding_mode == "trunc" and size >= 0 and divisor > 0):
            return size // divisor
    return torch.div(size, divisor, rounding_mode=rounding_mode)
'''

REPHRASINGS = {
    "equal": '''\
def _equal(one, other):
    """torch.equal, in operators that torch.compile can trace."""
    if torch.compiler.is_dynamo_compiling() and torch.is_tensor(one):
        return (one == other).all().item() if one.shape == other.shape else False
    return one.equal(other)
''',
    "allclose": '''\
def _allclose(one, other, *args, **kwargs):
    """torch.allclose, in operators that torch.compile can trace."""
    if torch.compiler.is_dynamo_compiling() and torch.is_tensor(one):
        return torch.isclose(one, other, *args, **kwargs).all().item()
    return one.allclose(other, *args, **kwargs)
''',
    "is_nonzero": '''\
def _is_nonzero(tensor):
    """torch.is_nonzero, in operators that torch.compile can trace."""
    if torch.compiler.is_dynamo_compiling() and torch.is_tensor(tensor):
        return (tensor != 0).item()
    return tensor.is_nonzero()
''',
    "tolist": '''\
def _tolist(tensor):
    """Tensor.tolist, which torch.compile traces only for integers."""
    if not torch.compiler.is_dynamo_compiling() or not torch.is_tensor(tensor):
        return tensor.tolist()

    def listed(part):
        return [listed(row) for row in part.unbind()] if part.dim() else part.item()

    return listed(tensor)
''',
}

OPAQUE = '''\
def _opaque(name, takes, gives, fake, writes=()):
    """Under torch.compile, run a function as one operator.

    `takes` and `gives` name the kinds of its arguments and results, `fake` makes tensors like its results, and
    `writes` lists the positions of the arguments that it changes.
    """
    kinds = (gives,) if isinstance(gives, str) else gives or ()
    types = {"tensor": "Tensor", "detached": "Tensor", "array": "Tensor", "int": "SymInt"}
    parameters = [f"{types.get(kind, kind)}{f'(w{i}!)' * (i in writes)} a{i}" for i, kind in enumerate(takes)]
    schema = f"({', '.join(parameters)}) -> ({', '.join(['Tensor'] * len(kinds))})"

    def pack(results):
        return results[0] if len(results) == 1 else tuple(results) or None

    def decorate(function):
        def run(*given):
            results = function(*(g.numpy() if kind == "array" else g for kind, g in zip(takes, given)))
            results = [results] if isinstance(gives, str) else results or ()
            found, promised = [r if torch.is_tensor(r) else torch.as_tensor(r.copy()) for r in results], fake(*given)
            if [(f.shape, f.dtype, f.device) for f in found] != [(p.shape, p.dtype, p.device) for p in promised]:
                raise RuntimeError(f"the results of {name} are not as its fake promised")
            return pack([p.copy_(f) for p, f in zip(promised, found)])

        operator = torch.library.custom_op(name, run, mutates_args=[f"a{i}" for i in writes], schema=schema)
        operator.register_fake(lambda *given: pack(fake(*given)))

        def call(*given):
            if not torch.compiler.is_dynamo_compiling():
                return function(*given)
            given = [torch.as_tensor(g).detach() if k in ("array", "detached") else g for k, g in zip(takes, given)]
            results = operator(*given)
            results = [results] if len(kinds) == 1 else results or ()
            results = tuple(r.numpy() if kind == "array" else r for kind, r in zip(kinds, results))
            return results[0] if isinstance(gives, str) else results or None

        return call

    return decorate
'''
