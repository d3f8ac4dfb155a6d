#!/usr/bin/env bash
# Build Horovod with HOROVOD_GPU_OPERATIONS=NCCL, to check that its queue can be read. The build
# needs CUDA 13 and no GPU. It downloads 3 GB, so CI does not run it.
# Usage: make_horovod_nccl_env.sh PYTHON FOLDER
set -euo pipefail
python=$1 folder=$(realpath -m "$2") cuda=${CUDA_HOME:-/usr/local/cuda}

for program in mpicxx cmake; do
    command -v $program >/dev/null || { echo "$program is missing" >&2; exit 1; }
done
"$python" -m venv "$folder"
source "$folder/bin/activate"
pip install --quiet 'setuptools<80' wheel torch==2.14.1 cffi cloudpickle numpy packaging psutil pyyaml

mkdir -p "$folder/build/lib"
cd "$folder/build"
pip download --quiet --no-deps --no-build-isolation --no-binary horovod horovod==0.28.1
tar --extract --strip-components 1 --file horovod-0.28.1.tar.gz
# This PyTorch's headers need C++20, and this CUDA's C++17.
sed -i -E 's/CMAKE_CXX_STANDARD [0-9]+/CMAKE_CXX_STANDARD 20/' horovod/torch/CMakeLists.txt
sed -i -E 's/CMAKE_CUDA_STANDARD [0-9]+/CMAKE_CUDA_STANDARD 17/' horovod/common/ops/cuda/CMakeLists.txt

# Horovod links NCCL statically by default, which puts up to 550 kB of .bss behind its own state.
# PyPI and conda-forge have only the shared library, so a linker script adds that much to it.
nccl=$(python -c 'import nvidia.nccl; print(nvidia.nccl.__path__[0])')
echo 'char in_place_of_nccl[550000];' | gcc -x c -fPIC -c -o lib/padding.o -
echo "INPUT($PWD/lib/padding.o $nccl/lib/libnccl.so.2)" >lib/libnccl_static.a

LDFLAGS=-Wl,--allow-multiple-definition MAKEFLAGS=${MAKEFLAGS:--j2} \
    HOROVOD_CUDA_HOME=$cuda CMAKE_LIBRARY_PATH=$cuda/lib64 \
    HOROVOD_GPU_OPERATIONS=NCCL HOROVOD_BUILD_CUDA_CC_LIST=80 \
    HOROVOD_NCCL_INCLUDE=$nccl/include HOROVOD_NCCL_LIB=$PWD/lib \
    HOROVOD_WITH_PYTORCH=1 HOROVOD_WITH_MPI=1 HOROVOD_WITHOUT_GLOO=1 HOROVOD_WITHOUT_NVTX=1 \
    pip install --verbose --no-build-isolation .
