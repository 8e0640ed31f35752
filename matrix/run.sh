#!/usr/bin/env bash
# Run the core tests on each supported torch and Python. Arguments go to pytest, and ROWS picks rows.
set -uo pipefail
cd "$(dirname "$0")/.."

# Name, Python, where torch comes from, and which. conda-forge has CPU builds; PyPI's are what users get.
table="\
2.5    3.11 conda pytorch=2.5.1=cpu*
2.7    3.11 conda pytorch=2.7.1=cpu*
2.10   3.10 conda pytorch=2.10.0=cpu*
2.11   3.12 pip   torch==2.11.0
2.13   3.11 conda pytorch=2.13.0=cpu*
2.14   3.14 pip   torch==2.14.1
newest 3.13 pip   torch"

# Inductor's own faults differ by release and compiler, and are not what the matrix is about.
# Older releases compile fewer of the generated programs, which must equal eager all the same.
core=(tests/core tests/repairs tests/generator tests/devices tests/waiting tests/kinds tests/steps
    tests/host/test_requirements.py::test_this_release_has_every_row
    -k "not inductor and not neither_indexes_out_of_bounds and not end_up_compiled")

build() {
    local prefix=$1 python=$2 source=$3 torch=$4 from_conda=()
    [[ $source == conda ]] && from_conda=("$torch")
    if [[ ! -x $prefix/bin/python ]]; then
        micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
            "python=$python" pip "${from_conda[@]}" || return
    fi
    local install=("$prefix/bin/python" -m pip install --quiet --no-compile)
    if [[ $source == pip ]]; then
        "${install[@]}" --upgrade "$torch" || return
    fi
    "${install[@]}" --requirement matrix/requirements.txt
}

command -v micromamba >/dev/null || { echo "make matrix needs micromamba on PATH" >&2; exit 2; }
export OMP_NUM_THREADS=1 PYTHONPATH=$PWD/src
status=0 results=()
for name in ${ROWS:-$(cut -d' ' -f1 <<<"$table")}; do
    read -r _ python source torch < <(awk -v name="$name" '$1 "" == name' <<<"$table") ||
        { echo "no row is called $name" >&2; exit 2; }
    prefix=$PWD/.envs/matrix-$name
    if ! build "$prefix" "$python" "$source" "$torch"; then
        status=1 results+=("$name: the environment could not be built")
        continue
    fi
    # The release that is installed, since a pip constraint may hold "newest" back.
    title=$("$prefix/bin/python" -c 'import importlib.metadata as m, platform
print("torch", m.version("torch"), "on Python", platform.python_version())')
    echo "$title"
    PATH=$prefix/bin:$PATH python -m pytest -q -rfEsx --disable-warnings "${core[@]}" "$@" |
        tee "$prefix/tests.log" || status=1
    results+=("$title: $(tail -1 "$prefix/tests.log")")
done
printf '%s\n' "" "${results[@]}"
exit $status
