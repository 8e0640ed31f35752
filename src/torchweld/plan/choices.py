"""The ways of compiling that ``torchweld tune`` chooses among, in the order in which it tries them."""

CHOICES = ("static-sizes", "onednn", "cpp-wrapper", "freezing", "autotuning", "cuda-graphs", "regional")
STATIC_SIZES, ONEDNN, CPP_WRAPPER, FREEZING, AUTOTUNING, CUDA_GRAPHS, REGIONAL = CHOICES
