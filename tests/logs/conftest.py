import gzip
import json
from pathlib import Path
from types import SimpleNamespace

import pytest

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def corpus():
    """Recorded output by name, such as ``2.13-prints-fullgraph``, with its cause and the lines to blame."""
    return {
        f"{path.name.removeprefix('torch-').removesuffix('.json.gz')}-{name}": SimpleNamespace(**log)
        for path in sorted((HERE / "corpus").glob("*.json.gz"))
        for name, log in json.loads(gzip.decompress(path.read_bytes())).items()
    }
