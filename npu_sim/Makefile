# Builds what ci/npu-sim runs on, under $(OUT): a virtual environment, a stand-in for CANN, and our plugin, which
# setup.py builds against that stand-in as it would against the real thing.
ROOT := $(abspath $(dir $(lastword $(MAKEFILE_LIST)))..)
SIM := $(ROOT)/npu_sim
OUT := $(ROOT)/build/npu-sim
PYTHON ?= python3
TORCH := $(shell grep '^torch==' $(SIM)/requirements.txt)
TORCH_INDEX := https://download.pytorch.org/whl/cpu

VENV := $(OUT)/venv
INSTALL := $(VENV)/bin/pip install -q --no-compile
LIB := $(OUT)/cann/lib64
SITE = $(wildcard $(VENV)/lib/python3*/site-packages)
STRICT := -Wall -Wextra -Werror
COMPILE := $(CXX) -std=c++20 -fPIC $(STRICT)
NPU_HEADERS = $(addprefix -isystem $(SITE)/torch_npu/include,/ /third_party/acl/inc /third_party/hccl/inc)
TORCH_HEADERS = $(addprefix -isystem $(SITE)/torch/include,/ /torch/csrc/api/include)
# Not -march=native: the build may be cached from another machine.
SIMD := $(if $(shell grep -s -m1 -w avx2 /proc/cpuinfo),-mavx2 -mfma)

HEADERS := $(wildcard $(SIM)/*/*.h) $(ROOT)/kernels_ascendc/arguments.h
MODEL := $(patsubst $(SIM)/%.cpp,$(OUT)/objects/%.o,$(wildcard $(SIM)/model/*.cpp $(SIM)/timeline/*.cpp))
RUNTIME := $(patsubst %,$(OUT)/objects/runtime/%.o,acl estimates launcher)
PRODUCT := $(shell find $(ROOT)/kernels_ascendc $(ROOT)/op_plugin -type f) $(ROOT)/setup.py

all: $(OUT)/plugin.done $(LIB)/libnpu_sim_aten.so

# torch_npu refuses a CUDA build of torch. PyPI has no other, so the CPU build may have to come from PyTorch's index.
$(OUT)/venv.done: $(SIM)/requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) $(TORCH) || $(INSTALL) --index-url $(TORCH_INDEX) $(TORCH)
	$(INSTALL) -r $<
	touch $@

$(MODEL): $(OUT)/objects/%.o: $(SIM)/%.cpp $(HEADERS)
	mkdir -p $(@D)
	$(COMPILE) -O3 $(SIMD) -fno-semantic-interposition -c $< -o $@

$(OUT)/objects/runtime/%.o: $(SIM)/runtime/%.cpp $(HEADERS) $(OUT)/venv.done
	mkdir -p $(@D)
	$(COMPILE) -O1 $(NPU_HEADERS) -c $< -o $@

$(OUT)/stubs.done: $(SIM)/runtime/stubs.py $(OUT)/venv.done
	mkdir -p $(LIB)
	$(VENV)/bin/python $< $(SITE)/torch_npu ascendcl | $(CXX) -x c -fPIC -c - -o $(OUT)/stubs.o
	$(VENV)/bin/python $< $(SITE)/torch_npu atb | $(CXX) -x c -fPIC -shared - -o $(LIB)/libatb.so
	for name in hccl ge_runner graph acl_tdt_channel; do $(CXX) -x c -shared /dev/null -o $(LIB)/lib$$name.so; done
	touch $@

# torch_npu looks aclSetCompileopt up in libacl_op_compiler, which finds it in its dependency.
$(LIB)/libascendcl.so: $(MODEL) $(RUNTIME) $(OUT)/stubs.done
	$(CXX) -shared -Wl,-soname,libascendcl.so $(MODEL) $(RUNTIME) $(OUT)/stubs.o -o $@
	$(CXX) -shared -Wl,--no-as-needed $@ -o $(LIB)/libacl_op_compiler.so

$(LIB)/libnpu_sim_aten.so: $(SIM)/runtime/aten.cpp $(SIM)/runtime/device.h $(OUT)/venv.done | $(LIB)/libascendcl.so
	$(COMPILE) -shared $(TORCH_HEADERS) $(NPU_HEADERS) $< -o $@ \
	    -L$(SITE)/torch/lib -L$(SITE)/torch_npu/lib -L$(LIB) -lc10 -ltorch_cpu -ltorch_npu -lascendcl

$(OUT)/plugin.done: $(PRODUCT) $(HEADERS) $(SIM)/runtime/ascendc.cmake $(LIB)/libascendcl.so
	mkdir -p $(OUT)/cann/tools/tikcpp/ascendc_kernel_cmake
	ln -sf $(SIM)/runtime/ascendc.cmake $(OUT)/cann/tools/tikcpp/ascendc_kernel_cmake/
	+cd $(ROOT) && PATH="$(VENV)/bin:$$PATH" ASCEND_HOME_PATH=$(OUT)/cann CXXFLAGS="$(STRICT)" \
	    python setup.py -q build_ext --build-temp $(OUT)/cmake --build-lib $(OUT)/plugin
	touch $@

$(OUT)/calibration: $(wildcard $(SIM)/calibration/*.cpp) $(MODEL) $(HEADERS)
	$(COMPILE) -O1 -I$(SIM)/include $(filter-out %.h,$^) -o $@

# For tests/ascend.
$(OUT)/planted_faults: $(ROOT)/tests/ascend/planted_faults.cpp $(MODEL) $(HEADERS)
	$(COMPILE) -I$(SIM) -I$(SIM)/include $< $(MODEL) -o $@

$(OUT)/tiling_test: $(ROOT)/tests/ascend/tiling_test.cpp $(wildcard $(ROOT)/op_plugin/tiling.*) $(HEADERS)
	$(COMPILE) -O1 -I$(ROOT)/op_plugin -I$(ROOT)/kernels_ascendc $< $(ROOT)/op_plugin/tiling.cpp -o $@
