"""What is known of the functions of Python, NumPy and torch. A function that is not listed here is not known."""

import functools
import re
import sys
from enum import Enum, auto
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch

from torchweld.host.eager.operator_calls import is_registered_operator


class Effect(Enum):
    LOOKS = auto()
    """It changes nothing, and neither calls nor iterates over its arguments."""
    COMPUTES = auto()
    """It changes nothing, but may call or iterate over its arguments."""
    BUILDS = auto()
    """As ``COMPUTES``, and the result is a new object."""
    WRITES = auto()
    """It changes its receiver, or else its first argument."""
    DRAWS = auto()
    """It advances the random generator that is its receiver."""
    SHUFFLES = auto()
    """As ``DRAWS``, and it changes its argument."""
    OPERATES = auto()
    """An operator of torch's. It may draw, and writes only where a keyword says so."""
    FOREIGN = auto()
    """It leads to code of somebody else's that cannot be looked into."""
    UNKNOWN = auto()


LOOKS, COMPUTES, BUILDS, WRITES, DRAWS, SHUFFLES, OPERATES, FOREIGN, UNKNOWN = Effect

KNOWN_PACKAGES = frozenset({*sys.stdlib_module_names, "torch", "numpy", "torchweld"})

_CONTAINERS = r"(builtins|collections)\.(list|dict|set|bytearray|deque|OrderedDict|defaultdict|Counter)"
_IMMUTABLE = r"builtins\.(str|bytes|int|bool|float|complex|tuple|frozenset|range|slice|mappingproxy|dict_\w+)"
_GENERATORS = r"random\.Random|numpy\.random\.(\w+\.)?(Generator|RandomState)"
_TENSOR = r"torch\.(_C|_tensor)\.\w*Tensor(Base)?"
_OPERATORS = r"torch\.(_VariableFunctions\w*|_C\._(nn|linalg|fft|special)|functional|nn\.functional)"

# The first pattern that matches the whole of a qualified name decides.
_TABLE = [
    (LOOKS, r"builtins\.(isinstance|issubclass|callable|type|id|len|hash|repr|ascii|format|abs|round|divmod|pow)"),
    (LOOKS, r"builtins\.(str|int|bool|float|complex|range|slice|bin|hex|oct|chr|ord|super|dir)"),
    (LOOKS, r"builtins\.(object\.__sizeof__|\w*(Error|Exception))"),
    (BUILDS, r"builtins\.(list|dict|set|bytearray|sorted|iter|map|filter|zip|enumerate|reversed|object)"),
    (COMPUTES, r"builtins\.(tuple|frozenset|bytes|min|max|sum|any|all|vars)"),
    (WRITES, r"builtins\.(next|setattr|delattr|object\.__(setattr|init)__)"),
    (BUILDS, rf"{_IMMUTABLE}\.r?split(lines)?|{_CONTAINERS}(\.(copy|fromkeys|union|intersection|difference))?"),
    (LOOKS, rf"{_CONTAINERS}\.(get|keys|values|items|index|count|__contains__|__len__)"),
    (WRITES, rf"{_CONTAINERS}\.\w+"),
    (COMPUTES, rf"{_IMMUTABLE}\.\w+"),
    (WRITES, r"bisect\.insort\w*|heapq\.heap\w+|struct\.(Struct\.)?pack_into|(hashlib|blake2)\.\w+\.update"),
    (BUILDS, r"itertools\.\w+(\.from_iterable)?|hashlib\.\w+|blake2\.\w+|copy\.(deep)?copy|json\.loads"),
    (BUILDS, r"re\.(Pattern\.)?(split|findall|finditer)|types\.SimpleNamespace|io\.(String|Bytes)IO"),
    (WRITES, r"io\.(String|Bytes)IO\.\w+"),
    (COMPUTES, r"zlib\.(crc32|adler32|compress|decompress)|(json|pickle)\.dumps|functools\.reduce"),
    (COMPUTES, r"(math|cmath|bisect|heapq|re|string|struct|binascii|base64|hashlib|blake2|unicodedata)\.[\w.]+"),
    (COMPUTES, r"(textwrap|fnmatch|fractions|platform|typing)\.[\w.]+|decimal\.Decimal(\.\w+)?|statistics\.[a-z]\w+"),
    (LOOKS, r"operator\.(add|sub|mul|(true|floor)div|mod|pow|neg|abs|[lg][te]|eq|ne|not_|and_|or_|xor|index)"),
    (LOOKS, r"inspect\.(is\w+|signature|unwrap|get(source\w*|file|module|doc|attr_static|fullargspec|mro))"),
    (LOOKS, r"inspect\.Signature\.\w+|functools\.partial|dataclasses\.(fields|is_dataclass)|copy\.replace"),
    (LOOKS, r"importlib\.(util\.find_spec|metadata\.(version|metadata|distribution|packages_distributions))"),
    (LOOKS, r"(os|posix|nt)\.(getenv|getpid|getcwd|cpu_count|fspath|uname)|os\._Environ\.(get|__getitem__|copy)"),
    (LOOKS, r"(posixpath|ntpath|genericpath)\.(exists|is\w+|join|split\w*|\w+name|\w+path|expand\w+)"),
    (LOOKS, r"contextvars\.ContextVar\.get|thread\.get_ident|contextlib\.(suppress|nullcontext)"),
    (LOOKS, r"logging\.(Root)?Logger\.(isEnabledFor|getEffectiveLevel)|weakref\.(ref|ReferenceType)\.__call__"),
    (LOOKS, r"ctypes\.(c_\w+|byref|pointer|POINTER|cast|sizeof|addressof)"),
    (FOREIGN, r"ctypes\.(.*\.__call__|mem(move|set))|numpy\.[\w.]+\.__call__|numpy\..*\(vectorized\)|torch\.ops\..*"),
    # Random generators
    (BUILDS, r"random\.Random|numpy\.random\.(\w+\.)?(default_rng|RandomState|Generator|PCG64|MT19937|Philox)"),
    (WRITES, rf"({_GENERATORS})\.(seed|[gs]et_?state|spawn|permuted)"),
    (SHUFFLES, rf"({_GENERATORS})\.shuffle"),
    (DRAWS, rf"({_GENERATORS})\.\w+"),
    (UNKNOWN, r"numpy\.random\..*"),
    # NumPy
    (UNKNOWN, r"numpy\.([\w.]+\.)?(save\w*|load\w*|\w*fromtxt|(to|from)file|dump|\w*memmap|set_?(err|print|buf)\w*)"),
    (WRITES, r"numpy\.([\w.]+\.)?(copyto|put\w*|place|fill_diagonal|ufunc\.at)"),
    (WRITES, r"numpy\.ndarray\.(fill|sort|resize|partition|itemset|setfl\w+|setfield|byteswap|__(i\w+|setitem)__)"),
    (COMPUTES, r"numpy\.[\w.]+"),
    # torch
    (UNKNOWN, rf"{_TENSOR}\.(backward|register_\w+|retain_grad|record_stream|\w*storage|set_|apply_|map2?_)"),
    (UNKNOWN, r"torch\.[\w.]*(rng_state\w*|batch_norm\w*|instance_norm|embedding\w*|fused_\w+|amp_\w+)"),
    (LOOKS, rf"{_TENSOR}\.(data_ptr|size|stride|numel|dim|element_size|storage_offset|is_\w+|numpy|item|tolist)"),
    (WRITES, rf"({_TENSOR}|{_OPERATORS})\.(\w*[^_]_|__(i(add|sub|mul|\w*div|mod|pow|and|x?or)|setitem)__)"),
    (OPERATES, rf"({_TENSOR}|{_OPERATORS})\.[\w.<>]+"),
    (OPERATES, r"torch\.nn\.attention\.flex_attention\.(create_\w+|(and|or)_masks|BlockMask(\.[a-z]\w+)?)"),
    (WRITES, r"torch\.nn\.modules\.module\.Module\.(__init__|register_(buffer|parameter))"),
    (OPERATES, r"torch\.nn\.parameter\.(Buffer|Parameter)"),
    (BUILDS, r"torch\.(_C\.)?Generator"),
    (WRITES, r"torch\.(_C\.)?Generator\.\w+"),
    (LOOKS, r"torch\.(Size|device|dtype|finfo|iinfo|torch_version\.\w+)(\.\w+)?"),
    (LOOKS, r"torch\.((_C|cuda|cpu|xpu|mps|compiler|jit|_jit_internal|distributed|backends)[\w.]*\.)?_?(is|get)_\w+"),
    (LOOKS, r"torch\.cuda\.(current_(device|stream)|device_count|device|device_of)|torch\._C\._cuda_get\w+"),
    (LOOKS, r"torch\.(autograd\.grad_mode\.(no|enable)_grad|amp\.autocast_mode\.autocast|_C\.DisableTorchFunction\w*)"),
]
_RULES = [(effect, re.compile(pattern)) for effect, pattern in _TABLE]
_CALLS_NOTHING = re.compile(
    r"builtins\.(?!(sorted|min|max|map|filter|iter|list\.sort)$)|(copy|pickle|types|torch\.nn\.modules)\."
)
_CONTEXTS = re.compile(
    r"contextlib\.(suppress|nullcontext)|numpy\.[\w.]*errstate|torch\.cuda\.device(_of)?"
    r"|torch\.(autograd\.grad_mode\.(no|enable)_grad|amp\.autocast_mode\.autocast|_C\.DisableTorchFunction\w*)"
)


@functools.lru_cache(maxsize=4096)
def effect_of(name: str) -> Effect:
    return next((effect for effect, pattern in _RULES if pattern.fullmatch(name)), UNKNOWN)


def is_the_programs(function: Any) -> bool:
    """Python code of any package but Python's own, NumPy and torch."""
    if type(function) is not FunctionType:
        return False
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    return package not in KNOWN_PACKAGES and not package.startswith("namedtuple_")


@functools.lru_cache(maxsize=4096)
def may_call_its_arguments(name: str) -> bool:
    return not _CALLS_NOTHING.match(name)


def restores_what_it_sets(manager: Any) -> bool:
    return bool(_CONTEXTS.fullmatch(name_of(type(manager))))


def receiver_of(callee: Any) -> Any:
    """None for anything but a bound method of an instance."""
    receiver = None if isinstance(callee, type) else getattr(callee, "__self__", None)
    return None if isinstance(receiver, (ModuleType, type)) else receiver


def name_of(callee: Any) -> str:
    """Such as ``bisect.insort`` or ``builtins.list.append``. An accelerator module goes by the name of its owner."""
    kind = type(callee)
    if kind is MethodType:
        name = name_of(callee.__func__)
        # What a mixin's method does depends on the class that it is mixed into.
        is_mixin = name.startswith("collections.abc.")
        return f"{name_of(type(callee.__self__))}.{callee.__name__}" if is_mixin else name
    if callee is torch.nn.Module.__init__:
        # Dynamo puts a wrapper of its own round it.
        return "torch.nn.modules.module.Module.__init__"
    if kind is FunctionType:
        # A decorator's wrapper carries the name of what it wraps, but not its globals.
        return f"{callee.__globals__.get('__name__')}.{callee.__qualname__}"
    if kind.__name__ == "ufunc":
        return f"numpy.{callee.__name__}"
    if is_registered_operator(callee):
        return f"torch.ops.{callee}"
    if not hasattr(callee, "__qualname__"):
        return f"{name_of(kind)}.__call__"
    receiver = None if isinstance(callee, type) else getattr(callee, "__self__", None)
    owner = getattr(callee, "__objclass__", None)
    if receiver is not None and not isinstance(receiver, ModuleType):
        classes = (receiver if isinstance(receiver, type) else type(receiver)).__mro__
        owner = next((cls for cls in classes if callee.__name__ in vars(cls)), None)
    if owner is not None:
        return f"{name_of(owner)}.{callee.__name__}"
    if callee.__qualname__.startswith("TensorBase."):
        # A static method of a native class names no module.
        return f"torch._C.{callee.__qualname__}"
    module = getattr(callee, "__module__", None) or getattr(receiver, "__name__", None)
    return f"{str(module).lstrip('_')}.{callee.__qualname__}"
