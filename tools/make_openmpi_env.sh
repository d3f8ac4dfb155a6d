#!/usr/bin/env bash
# Build Horovod with Open MPI and Gloo, which no ready-made package has. It takes a few minutes.
# Usage: make_openmpi_env.sh PYTHON FOLDER
set -euo pipefail
python=$1 folder=$(realpath -m "$2")

for program in mpicxx cmake; do
    command -v $program >/dev/null ||
        { echo "$program is missing (Debian: libopenmpi-dev openmpi-bin cmake g++)" >&2; exit 1; }
done
"$python" -m venv "$folder"
source "$folder/bin/activate"
pip install --quiet --no-compile 'setuptools<80' wheel torch==2.13.0 \
    cffi cloudpickle mpi4py numpy packaging psutil pyyaml

source=$(mktemp -d)
trap 'rm -rf "$source"' EXIT
cd "$source"
pip download --quiet --no-deps --no-build-isolation --no-binary horovod horovod==0.28.1
tar --extract --strip-components 1 --file horovod-0.28.1.tar.gz
# This PyTorch's headers need C++20, and define some symbols in every file that includes them.
sed -i -E 's/CMAKE_CXX_STANDARD [0-9]+/CMAKE_CXX_STANDARD 20/' horovod/torch/CMakeLists.txt
# Optimisation and debugging information take most of the compiler's time, and move no field that
# we read. The Horovod from conda-forge is an optimised build.
sed -i -E '/CXX_FLAGS_RELWITHDEBINFO/s/"-O2" "-O3"/"-O2 -g" "-O0"/' CMakeLists.txt
LDFLAGS=-Wl,--allow-multiple-definition MAKEFLAGS=-j2 \
    HOROVOD_WITH_PYTORCH=1 HOROVOD_WITH_MPI=1 HOROVOD_WITH_GLOO=1 \
    pip install --quiet --no-build-isolation .

# Write the bytecode of what jobs import, which the read-only test hosts cannot do.
cd /
python -W ignore -c 'import horovod.runner.launch, horovod.torch, mpi4py'
