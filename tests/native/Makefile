# Builds the CUDA kernels for the CPU. This folder's arch/ comes first on the include path, and so
# stands in for the real one's instructions and streams.
ROOT := ../..
BUILD := $(ROOT)/build/emulator
# The tensor cores and the copy engine are not emulated.
KERNELS := $(shell find $(ROOT)/cuda/ops -name '*.cu' -not -path '*/ops/matmul/*')
SOURCES := $(KERNELS) emulator.cc entry_points.cc
OBJECTS := $(patsubst %,$(BUILD)/%.o,$(notdir $(SOURCES)))
VPATH := $(sort $(dir $(SOURCES)))
FLAGS := -std=c++17 -O1 -fPIC -fno-strict-aliasing -MMD -MP -I. -I$(ROOT) -I$(ROOT)/cuda

$(BUILD)/libemulator.so: $(OBJECTS)
	$(CXX) -shared $^ -o $@

$(BUILD)/%.o: %
	@mkdir -p $(BUILD)
	$(CXX) $(FLAGS) -x c++ -c $< -o $@

-include $(OBJECTS:.o=.d)
