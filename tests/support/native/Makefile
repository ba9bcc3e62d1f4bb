# Builds the CUDA kernels for the CPU. This folder's arch/ comes first on the include path, and so
# stands in for the real one's instructions and streams.
ROOT := ../../..
BUILD := $(ROOT)/build/emulator
# The tensor cores and the copy engine are not emulated.
KERNELS := $(shell find $(ROOT)/cuda/ops -name '*.cu' -not -path '*/ops/matmul/*')
SOURCES := $(KERNELS) $(wildcard $(ROOT)/tests/support/native/*.cc)
OBJECTS := $(SOURCES:$(ROOT)/%=$(BUILD)/%.o)
FLAGS := -std=c++17 -O1 -fPIC -fno-strict-aliasing -MMD -MP -I. -I$(ROOT) -I$(ROOT)/cuda

$(BUILD)/libemulator.so: $(OBJECTS)
	$(CXX) -shared $^ -o $@

$(BUILD)/%.o: $(ROOT)/%
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) -x c++ -c $< -o $@

-include $(OBJECTS:.o=.d)
