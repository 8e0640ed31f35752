"""The statements that programs are made of, a module for each kind."""

from generator.statements import (
    autograd,
    blocks,
    hoisting,
    memory,
    numbers,
    output,
    seals,
    steps,
    surroundings,
    translations,
    trials,
)

KINDS = {
    "branches": numbers.BRANCHES,
    "arithmetic": numbers.ARITHMETIC,
    "hoisting": hoisting.STATEMENTS,
    "state": trials.STATE,
    "draws": trials.DRAWS,
    "seals": seals.STATEMENTS,
    "output": output.STATEMENTS,
    "autograd": autograd.STATEMENTS,
    "steps": steps.STATEMENTS,
    "memory": memory.STATEMENTS,
    "surroundings": surroundings.STATEMENTS,
    "translations": translations.STATEMENTS,
}
BLOCKS = blocks.STATEMENTS
