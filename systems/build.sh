#!/usr/bin/env bash
# Build .envs/torch-RELEASE, or bring it up to date with its requirement lists.
set -euo pipefail
cd "$(dirname "$0")/.."

release=${1:-}
lists=systems/requirements/$release
if [[ ! -f $lists-no-deps.txt ]]; then
    echo "usage: systems/build.sh (2.5 | 2.6 | 2.7 | 2.13)" >&2
    exit 2
fi
prefix=$PWD/.envs/torch-$release
wanted=$(cat systems/requirements/common.txt "$lists.txt" "$lists-no-deps.txt" | cksum)
[[ -f $prefix/built && $(<"$prefix/built") == "$wanted" ]] && exit 0

if [[ ! -x $prefix/bin/python ]]; then
    if [[ $release == 2.13 ]]; then
        "${PYTHON:-python3}" -m venv "$prefix"
    elif command -v micromamba >/dev/null; then
        # conda-forge has CPU builds of old torch; PyPI's bring gigabytes of CUDA libraries.
        version=$(sed -n 's/^torch==//p' "$lists.txt")
        micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
            python=3.11 "pytorch=$version=cpu*" pip 'numpy<2'
    else
        echo "torch $release comes from conda-forge, and micromamba is not on PATH" >&2
        exit 2
    fi
fi

"$prefix/bin/python" -m pip install --quiet --no-warn-conflicts --requirement "$lists.txt"
# These two variables make flash-attn install its Python layer alone.
FLASH_ATTENTION_SKIP_CUDA_BUILD=TRUE FLASH_ATTENTION_FORCE_BUILD=TRUE \
    "$prefix/bin/python" -m pip install --quiet --no-deps --no-build-isolation --requirement "$lists-no-deps.txt"
echo "$wanted" >"$prefix/built"
