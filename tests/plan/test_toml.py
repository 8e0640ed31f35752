"""The plan's TOML reader agrees with tomlkit, and takes linear time."""

import time
from pathlib import Path

import pytest
import tomlkit
from hypothesis import given, settings
from hypothesis import strategies as st

from torchweld.errors import PlanError
from torchweld.plan import toml
from torchweld.plan.file import SIZE_LIMIT
from torchweld.plan.reader import read_programs

SYNTAX = r'''
a.b . "c d".'e' = 0x1F # a comment
"" = [+1, -0, 1_000, 0o7, 0b1, true,
  false, # another
  'C:\', "\t\"\\\u00e9\U0001F600", [], {},
]
long = """
one "two" \
   three"""""
inline = {x.y = 1, x.z = {w = "#"}}
[[p.q]]
[p.q.site]
n = 1
[[ p . q ]]
site.n = 2
[p]
m = 3
'''
TEXTS = [SYNTAX + "raw = '''\n\\n '' '''''\n", Path(__file__).with_name("format1.toml").read_text()]


def is_plain(value):
    if isinstance(value, (dict, list)):
        return all(map(is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, (str, int))


@pytest.mark.parametrize("text", TEXTS)
def test_every_form_is_read(text):
    assert toml.parse(text) == tomlkit.parse(text).unwrap()


def test_toml_1_1_is_read():
    assert toml.parse('a = {\n b = "\\e\\x41", # why\n}') == {"a": {"b": "\x1bA"}}


@settings(max_examples=500, deadline=None, derandomize=True)
@given(st.sampled_from(TEXTS), st.data(), st.integers(0, 8), st.text("[]{}=.,'\"\\#\n\t 10_aé", max_size=4))
def test_whatever_tomlkit_reads_is_read_the_same(text, data, length, insertion):
    start = data.draw(st.integers(0, len(text)))
    text = text[:start] + insertion + text[start + length :]
    try:
        expected = tomlkit.parse(text).unwrap()
    except Exception:
        return
    assert not is_plain(expected) or toml.parse(text) == expected


@pytest.mark.parametrize("text", ["a = 1\na = 2", "[a]\n[a]", "a = {}\na.b = 1", "a = []\n[[a]]", "a = b", 'a = "\\q"'])
def test_what_is_not_toml_is_refused_with_its_line(text):
    with pytest.raises(toml.TomlError, match=f"at line {len(text.splitlines())}$"):
        toml.parse(text)


@pytest.mark.parametrize(
    "part", ["a.k{} = 1\n", "k{} = 1\n", "[a.k{}]\n", "[[a]]\n[b.k{}]\n", "k{}.", "k{} = [\n", '"""{}', "#{}\n"]
)
def test_a_large_bad_plan_is_refused_quickly(part):
    text = "format = 1\n" + "".join(part.format(number) for number in range(SIZE_LIMIT // (len(part) + 3))) + "?"
    start = time.process_time()
    with pytest.raises(PlanError):
        read_programs(text)
    assert time.process_time() - start < 3


def test_a_valid_plan_of_many_keys_opens():
    keys = "".join(f"parameters.k{number} = 1\n" for number in range(40_000))
    text = f'format = 1\n[[program]]\nname = "f"\n[[program.entry]]\nrepair = "seal"\ncause = "unknown"\n{keys}'
    assert len(read_programs(text)["f"][0].parameters) == 40_000
