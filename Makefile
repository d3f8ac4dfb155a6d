# Every target installs what it needs under .envs/, with only Python and pip on the machine.
PYTHON ?= python3
DEV := .envs/dev
HOROVOD := .envs/horovod
OPENMPI := .envs/openmpi
TORCH := .envs/torch
JAX := .envs/jax
CODEGEN := .envs/codegen
CONDA_ENV := $(DEV)/bin/python tools/make_conda_env.py
PROTOS := $(wildcard proto/hvd_debug_proto/*.proto)
PROTOC = PATH="$(abspath $(CODEGEN))/bin:$$PATH" python -m grpc_tools.protoc -I proto
# conda's bytecode is stale once unpacked. Unless it is written again, imports take twice as long.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: bench soak demo test test-all lint proto check-proto clean

demo: $(DEV)/.done $(HOROVOD)/.done
	PATH="$(abspath $(HOROVOD))/bin:$$PATH" OMP_NUM_THREADS=1 \
	  $(DEV)/bin/hvd-debug run --stall-after 5 --on-hang abort --out build/demo -- \
	  horovodrun -np 4 python examples/blocked_loader.py; test $$? -eq 3

test: $(DEV)/.done $(HOROVOD)/.done $(TORCH)/.done $(JAX)/.done
	$(DEV)/bin/pytest $(ARGS)

# With the tests that need Open MPI and Gloo. Those with two hosts also need root.
test-all: $(OPENMPI)/.done
	$(MAKE) test

bench: $(DEV)/.done $(HOROVOD)/.done
	for name in snapshot latency overhead polling diagnosis relay logs; do \
	  $(DEV)/bin/python -m benchmarks.$$name || exit; done
	$(HOROVOD)/bin/python benchmarks/recorder.py

soak: $(DEV)/.done $(HOROVOD)/.done
	$(DEV)/bin/python -m benchmarks.soak

lint: $(DEV)/.done
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy

proto: OUT ?= proto
proto: $(CODEGEN)/.done
	$(PROTOC) --python_out=$(OUT) --mypy_out=quiet:$(OUT) $(PROTOS)
	$(PROTOC) --grpc_python_out=$(OUT) --mypy_grpc_out=quiet:$(OUT) proto/hvd_debug_proto/service.proto

check-proto:
	rm -rf build/proto && mkdir -p build/proto
	$(MAKE) proto OUT=build/proto
	diff -r -x '*.proto' -x __pycache__ -x __init__.py -x py.typed -x frames.py -x parts.py build/proto proto

clean:
	rm -rf .envs build dist

$(DEV)/.done: pyproject.toml
	$(PYTHON) -m venv $(DEV)
	$(DEV)/bin/pip install --quiet --editable '.[dev]' py-rattler
	touch $@

$(HOROVOD)/.done: | $(DEV)/.done
	$(CONDA_ENV) $(HOROVOD) python=3.9 pip horovod=0.28.1 pytorch-cpu=2.1 tensorflow-cpu=2.15 'numpy<2'
	touch $@

$(TORCH)/.done: | $(DEV)/.done
	$(CONDA_ENV) $(TORCH) python=3.13 pip pytorch-cpu numpy
	$(TORCH)/bin/python -m pip install --quiet lightning
	touch $@

# Apart from Horovod's, whose Python and NumPy are too old for today's JAX.
$(JAX)/.done:
	$(PYTHON) -m venv $(JAX)
	$(JAX)/bin/pip install --quiet 'jax>=0.4.30,<0.11'
	touch $@

$(OPENMPI)/.done: tools/make_openmpi_env.sh
	$< $(PYTHON) $(OPENMPI)
	touch $@

# This protoc writes no runtime version check, so its output loads under TensorFlow's protobuf.
# It has no wheel for Python 3.13, hence the Python 3.9 that comes with Horovod.
$(CODEGEN)/.done: | $(HOROVOD)/.done
	$(HOROVOD)/bin/python -m venv $(CODEGEN)
	$(CODEGEN)/bin/pip install --quiet grpcio-tools==1.59.3 mypy-protobuf==3.5.0 'setuptools<80'
	touch $@
