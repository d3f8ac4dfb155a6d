#!/usr/bin/env bash
# Build Horovod with Open MPI and Gloo, which no ready-made package has. It takes 4 to 10 minutes.
# Usage: make_openmpi_env.sh PYTHON FOLDER
set -euo pipefail
python=$1 folder=$(realpath -m "$2")

for program in mpicxx cmake; do
    command -v $program >/dev/null ||
        { echo "$program is missing (Debian: libopenmpi-dev openmpi-bin cmake g++)" >&2; exit 1; }
done
"$python" -m venv "$folder"
source "$folder/bin/activate"
pip install --quiet 'setuptools<80' wheel torch==2.13.0 \
    cffi cloudpickle mpi4py numpy packaging psutil pyyaml

source=$(mktemp -d)
trap 'rm -rf "$source"' EXIT
cd "$source"
pip download --quiet --no-deps --no-build-isolation --no-binary horovod horovod==0.28.1
tar --extract --strip-components 1 --file horovod-0.28.1.tar.gz
# This PyTorch's headers need C++20, and define some symbols in every file that includes them.
sed -i -E 's/CMAKE_CXX_STANDARD [0-9]+/CMAKE_CXX_STANDARD 20/' horovod/torch/CMakeLists.txt
LDFLAGS=-Wl,--allow-multiple-definition MAKEFLAGS=-j2 \
    HOROVOD_WITH_PYTORCH=1 HOROVOD_WITH_MPI=1 HOROVOD_WITH_GLOO=1 \
    pip install --quiet --no-build-isolation .
