"""Findings from pasted text, log files and TORCH_TRACE folders. Nothing here imports torch."""

from torchweld.logs.decoding import LogError
from torchweld.logs.reading import explain, explain_path, explain_stream

__all__ = ["LogError", "explain", "explain_path", "explain_stream"]
