#!/usr/bin/env bash
# Run the tests of the five systems on the torch of each report and on 2.13. Arguments go to pytest.
# RELEASES picks environments, and SYSTEMS_BACKEND=aot_eager is several times quicker than Inductor.
set -uo pipefail
cd "$(dirname "$0")/.."

export SYSTEMS_BACKEND=${SYSTEMS_BACKEND:-inductor} OMP_NUM_THREADS=1 PYTHONPATH=$PWD/src
failed=()
for release in ${RELEASES:-2.5 2.6 2.7 2.13}; do
    systems/build.sh "$release" || exit
    case $release in
        2.5) files=(tests/systems/test_{modelopt,xdit,unsloth}.py tests/distributed) ;;
        2.6) files=(tests/systems/test_gguf.py) ;;
        2.7) files=(tests/systems/test_{lazy_mask,torchtitan}.py) ;;
        2.13) files=(tests/systems/test_*.py tests/distributed) ;;
    esac
    prefix=$PWD/.envs/torch-$release
    # A process for each file, since these libraries patch torch when they are imported.
    for file in "${files[@]}"; do
        echo "torch $release: $file"
        # conda-forge's Inductor finds its headers through CONDA_PREFIX.
        CONDA_PREFIX=$prefix PATH=$prefix/bin:$PATH python -m pytest -q -rxs --disable-warnings "$file" "$@"
        # 5 is pytest's status where the arguments select nothing in a file.
        case $? in 0 | 5) ;; *) failed+=("torch $release: $file") ;; esac
    done
done
if ((${#failed[@]})); then
    printf 'FAILED on %s\n' "${failed[@]}" >&2
    exit 1
fi
