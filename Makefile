# Each target installs what it needs; scripts/install-packages says how.

TEST_PACKAGES = dataset-fashion-mnist g++ pkg-config iproute2 libclang-dev libopenmpi-dev openmpi-bin libmpich-dev mpich
PEERS = target/peers
# All that build without the CUDA toolkit.
FEATURES = mpi,sirtaki-bench/cuda

# Open MPI refuses root, and more ranks than cores, unless it is told otherwise.
export OMPI_ALLOW_RUN_AS_ROOT = 1
export OMPI_ALLOW_RUN_AS_ROOT_CONFIRM = 1
export OMPI_MCA_rmaps_base_oversubscribe = 1

# Cargo does not notice a change of MPICC. A setting that differs between the two keeps their builds apart.
KEEP_APART_openmpi = --config profile.dev.package.mpi-sys.opt-level=1
KEEP_APART_mpich = --config profile.dev.package.mpi-sys.opt-level=3
# The test targets $2, built with the MPI $1.
TEST_WITH = MPICC=mpicc.$1 MPIRUN=mpirun.$1 cargo test --workspace --locked $2 --features $(FEATURES) $(KEEP_APART_$1)

.PHONY: demo check dist test test-default test-openmpi test-mpich test-python test-tensorflow test-wheel
.PHONY: test-cluster test-image test-slurm test-terraform test-gpu test-gpu-simulated test-packages
.PHONY: test-torch-distributed test-tensorflow-2.15
.PHONY: python-module lint bench bench-gpu bench-gpu-simulated gpu-bundle compare ptx
.NOTPARALLEL:

# Without the package, the example downloads the data.
demo:
	-scripts/install-packages dataset-fashion-mnist
	cargo build --release --locked -p sirtaki-launcher -p sirtaki-examples --bins
	target/release/sirtaki run -np 2 -- target/release/fashion-mnist

# The inner loop. It needs no package beyond Rust and Python.
check:
	cargo fmt --all --check
	cargo clippy $(CHECK) --all-targets -- -D warnings
	$(TORCH)/ruff check
	$(TORCH)/ruff format --check
	$(TORCH)/mypy
	cargo test --workspace --locked --lib

dist:
	scripts/dist

test: test-default test-openmpi test-mpich test-python test-torch-distributed test-gpu-simulated

test-default: test-packages
	cargo test --workspace --locked

# This build also runs the tests of the GPU code that need no GPU.
test-openmpi: test-packages
	$(call TEST_WITH,openmpi,--tests) -- mpi:: gpu:: cuda::

test-mpich: test-packages
	$(call TEST_WITH,mpich,--lib --test job --test command --test ssh) -- mpi::

# The environments' folders, after making them if need be.
TORCH = $(shell scripts/python-env torch)/bin
TENSORFLOW = $(shell scripts/python-env tensorflow)/bin
PYTEST = python -m pytest -q -x -p no:cacheprovider
PYTHON_TESTS = bindings/python/tests
# Every rank of a job of 2, and then of 3, runs the tests in the folder $2 with the programs in $1.
ON_RANKS = for ranks in 2 3; do timeout 900 $1/sirtaki run -np $$ranks -- $1/$(PYTEST) $2 || exit; done

# `--tests` makes it share its dependencies with the tests' build.
python-module: test-packages
	MPICC=mpicc.openmpi cargo build --workspace --locked --lib --tests --features $(FEATURES) $(KEEP_APART_openmpi)

test-python: python-module
	$(call ON_RANKS,$(TORCH),$(PYTHON_TESTS)/ranks)
	$(TORCH)/$(PYTEST) $(PYTHON_TESTS)/commands $(PYTHON_TESTS)/examples

# The tests in PyTorch's wheel skip themselves for many reasons, so at least $2 must pass with the variables $1.
PYTORCH_SUITE = $1 $(TORCH)/$(PYTEST) $(PYTHON_TESTS)/distributed/pytorch_suite.py --must-pass $2
test-torch-distributed: python-module
	$(TORCH)/$(PYTEST) $(PYTHON_TESTS)/distributed
	$(call PYTORCH_SUITE,BACKEND=sirtaki,66)
	$(call PYTORCH_SUITE,BACKEND=gloo SIRTAKI_REPLACE=gloo,90)

# The tests for any Keras, with the programs in $1 and the variables $2, on $3 ranks.
KERAS_TESTS = $2 timeout 900 $1/sirtaki run -np $3 -- $1/$(PYTEST) $(PYTHON_TESTS)/tf/ranks && \
	$2 $1/$(PYTEST) $(PYTHON_TESTS)/tf/commands/test_horovod_scripts.py
test-tensorflow: python-module
	$(call KERAS_TESTS,$(TENSORFLOW),,3)
	$(call KERAS_TESTS,$(TENSORFLOW),TF_USE_LEGACY_KERAS=1,2)
	$(TENSORFLOW)/$(PYTEST) $(PYTHON_TESTS)/tf/commands --ignore-glob '*horovod_scripts.py'

test-tensorflow-2.15: python-module
	$(call KERAS_TESTS,$(shell scripts/python-env tensorflow-2.15)/bin,,2)

test-wheel: test-packages
	scripts/test-wheel

# They run sirtaki-bench, which Cargo builds with the right MPI only along with its own test target.
SSH_TESTS = --test ssh --test command
# Needs root. KUBEFLOW_CRDS may name a folder with Kubeflow's mpijobs.yaml and tfjobs.yaml, to validate against.
test-cluster: test-slurm
	$(call TEST_WITH,mpich,$(SSH_TESTS)) --no-run
	$(call TEST_WITH,openmpi,--tests) --no-run
	PYTHON=$(TORCH)/python scripts/cluster/cluster with sh -ec '\
		$(call TEST_WITH,mpich,$(SSH_TESTS)) -- --ignored mpi::; \
		$(call TEST_WITH,openmpi,$(SSH_TESTS) --test cluster --test inspect) -- --ignored --skip gpu:: $(if $(KUBEFLOW_CRDS),,--skip kubeflow::)'
	$(if $(KUBEFLOW_CRDS),,@echo "NOT TESTED: MPIJobs and TFJobs, since KUBEFLOW_CRDS is not set")

# Needs root.
test-image:
	scripts/test-image

# Needs root.
SLURM = $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/sirtaki/slurm
test-slurm: python-module
	scripts/install-packages slurm-wlm-basic-plugins libreadline8
	scripts/install-packages --unpack $(SLURM) slurmctld slurmd slurm-client
	PATH="$(SLURM)/usr/bin:$(SLURM)/usr/sbin:$$PATH" $(TORCH)/$(PYTEST) $(PYTHON_TESTS)/slurm

test-terraform:
	scripts/test-terraform

test-gpu:
	cargo test --locked -p sirtaki --features cuda --tests -- --ignored --test-threads 1 --skip simulated::

# Most of these tests wait, so several run at once.
GPU_TESTS = $(PYTHON_TESTS)/gpu
test-gpu-simulated: python-module
	gpu-simulator/run env $(call TEST_WITH,openmpi,--tests) -- --ignored gpu:: --test-threads 6
	gpu-simulator/run timeout 300 $(TORCH)/sirtaki run -np 3 -- $(TORCH)/$(PYTEST) $(GPU_TESTS)/capsules
	gpu-simulator/run timeout 300 $(TORCH)/sirtaki run -np 2 -- $(TORCH)/$(PYTEST) $(GPU_TESTS)/simulated
	SIRTAKI_TEST_DEVICE=cpu timeout 300 $(TORCH)/sirtaki run -np 2 -- $(TORCH)/$(PYTEST) $(GPU_TESTS)/pytorch

gpu-bundle:
	scripts/gpu-bundle/make

test-packages:
	scripts/install-packages $(TEST_PACKAGES)

# With a folder of its own, it can run beside the tests.
CHECK = --workspace --locked --target-dir target/lint
lint: test-packages
	cargo fmt --all --check
	cargo clippy $(CHECK) --all-targets -- -D warnings
	cargo clippy $(CHECK) --all-targets --features $(FEATURES) -- -D warnings
	cargo clippy --locked --target-dir target/lint -p sirtaki --features gpu -- -D warnings
	@# cudarc would let the nvcc on a user's path break these builds.
	test "$$(cargo tree --locked -p sirtaki-python -p sirtaki-c --features cuda -e normal | grep -c cudarc)" = 0
	RUSTDOCFLAGS="-D warnings" cargo doc $(CHECK) --no-deps --features $(FEATURES)
	$(TORCH)/ruff check
	$(TORCH)/ruff format --check
	$(TORCH)/mypy

bench:
	cargo bench --locked -p sirtaki-bench --bench throughput --bench guarantees --bench parameter_server
	cargo build --release --locked -p sirtaki-launcher
	python3 benches/hostfile.py target/release/sirtaki
	cargo bench --locked -p sirtaki-examples --bench chaos

# With one GPU, NCCL must take the two ranks for hosts.
ONE_GPU = env NCCL_HOSTID=rank$$SIRTAKI_RANK NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1
GPU_BENCH = bench --locked -p sirtaki-bench --features cuda
TWO_RANKS = cargo run --release --locked -p sirtaki-launcher -- run -np 2 --
bench-gpu:
	cargo $(GPU_BENCH) --bench gpu --bench overlap --no-run
	$(TWO_RANKS) sh -c '$(if $(shell nvidia-smi -L | sed 1d),,$(ONE_GPU)) cargo $(GPU_BENCH) -q --bench gpu --bench overlap'

bench-gpu-simulated:
	cargo build --locked -p sirtaki-gpu-simulator
	cargo $(GPU_BENCH) --bench overlap --no-run
	SIMULATED_LINK_BYTES_PER_SECOND=2e8 gpu-simulator/run $(TWO_RANKS) cargo $(GPU_BENCH) -q --bench overlap

ptx:
	nvcc -ptx -arch=compute_70 -std=c++17 --fmad=false -o collective/src/gpu/kernels.ptx collective/src/gpu/kernels.cu

compare: $(PEERS)/b_impi
	cargo build --release --locked
	$(PEERS)/torch/bin/python -m pip install --quiet --upgrade --no-deps --target target/release/python \
		./bindings/python cloudpickle
	python3 benches/peers/compare.py $(PEERS) target/release $(ARGS)

$(PEERS)/b_impi: benches/peers/install benches/peers/mpi_allreduce.c benches/peers/shared_sum.c
	benches/peers/install $(PEERS)
