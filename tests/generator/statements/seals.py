"""Native code that Dynamo cannot see into."""

from generator.changes import HIGH, MORE_ROWS, TRANSPOSED, assignment
from generator.statements.statement import Statement

STATEMENTS = (
    Statement(
        "SciPy function",
        "$v = $v + torch.from_numpy(special.function($u.detach().numpy()))",
        setup="import scipy.special\nspecial = types.SimpleNamespace(function=scipy.special.erf)",
        changes=(assignment("special.function", "scipy.special.expit", "scipy.special.erf"), TRANSPOSED),
    ),
    Statement(
        "SciPy method",
        "$v = $v + torch.from_numpy(curve.method($u.detach().numpy())).float()",
        setup="""
        import scipy.special
        class Curve:
            width = 1.0
            def rising(self, values):
                return scipy.special.erf(values / self.width)
            def falling(self, values):
                return scipy.special.erfc(values / self.width)
        shape = Curve()
        curve = types.SimpleNamespace(method=shape.rising)
        """,
        changes=(assignment("curve.method", "shape.falling", "shape.rising"), assignment("shape.width", 2.0, 1.0)),
    ),
    Statement(
        "SciPy distribution",
        "$v = $v + torch.from_numpy(statistic.method($u.detach().numpy())).float()",
        setup="""
        import scipy.stats
        normal = scipy.stats.norm(0, 1)
        statistic = types.SimpleNamespace(method=normal.cdf)
        """,
        changes=(assignment("statistic.method", "normal.pdf", "normal.cdf"),),
        is_costly=True,
    ),
    Statement(
        "callback",
        "$v = $u + torch.from_numpy(scipy.ndimage.generic_filter($s.expand(4).numpy(), smooth, size=3))",
        setup="""
        import scipy.ndimage
        outliers = [0]
        def smooth(window):
            if window[0] > 2:
                outliers[0] += 1
            return window[0]
        """,
        state="outliers",
        changes=(HIGH,),
    ),
    Statement(
        "ctypes copy",
        "$v = $v + native_copy($u.detach())",
        setup="""
        import ctypes
        libc = ctypes.CDLL(None)
        def native_copy(source):
            source = source.contiguous()
            target = torch.empty_like(source)
            size = ctypes.c_size_t(source.numel() * source.element_size())
            libc.memcpy(ctypes.c_void_p(target.data_ptr()), ctypes.c_void_p(source.data_ptr()), size)
            return target
        """,
        changes=(MORE_ROWS, TRANSPOSED),
    ),
    Statement(
        "array that changes",
        "$v = $v + torch.from_numpy(scipy.ndimage.correlate1d($u.detach().numpy(), taps))",
        setup="import scipy.ndimage\ntaps = np.array([0.25, 0.5, 0.25])",
        changes=(assignment("taps[0]", 1.0, 0.25),),
    ),
    Statement(
        "native error",
        """
        try:
            $v = $u + torch.from_numpy(scipy.linalg.cholesky((2 - $s).reshape(1, 1).numpy()))
        except ValueError:
            $v = $u * 0.5
        """,
        setup="import scipy.linalg",
        changes=(HIGH,),
    ),
    Statement(
        "native forward",
        "$v = Erf.apply($u)",
        setup="""
        import scipy.special
        class Erf(torch.autograd.Function):
            scale = 1.0
            @staticmethod
            def forward(ctx, values):
                return torch.from_numpy(scipy.special.erf(values.detach().numpy()))
            @staticmethod
            def backward(ctx, gradient):
                return gradient * Erf.scale
        every_call.append(lambda: setattr(Erf, 'scale', 1.0))
        """,
        changes=(assignment("feed.before_backward", "lambda: setattr(Erf, 'scale', 5.0)", "lambda: None"),),
        training=True,
    ),
    Statement(
        "disabled function",
        "$v = plain($u)",
        setup="@torch.compiler.disable\ndef plain(values):\n    return values + 0.5",
    ),
)
