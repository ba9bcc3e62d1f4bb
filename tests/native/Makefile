# Builds the CUDA kernels for the CPU, on this folder's hardware.cuh. tests/emulator.py runs it.
ROOT := ../..
BUILD := $(ROOT)/build/emulator
# The tensor cores and the copy engine are not emulated.
LEFT_OUT := $(ROOT)/cuda/hardware/% $(ROOT)/cuda/matmul/%
KERNELS := $(filter-out $(LEFT_OUT),$(wildcard $(ROOT)/cuda/*.cu $(ROOT)/cuda/*/*.cu))
SOURCES := $(KERNELS) $(ROOT)/cuda/top_k_plan.cc emulator.cc entry_points.cc
OBJECTS := $(patsubst %,$(BUILD)/%.o,$(notdir $(SOURCES)))
VPATH := $(sort $(dir $(SOURCES)))
FLAGS := -std=c++17 -O1 -fPIC -fno-strict-aliasing -MMD -MP -I. -I$(ROOT)/include -I$(ROOT)/cuda

$(BUILD)/libemulator.so: $(OBJECTS)
	$(CXX) -shared $^ -o $@

$(BUILD)/%.o: %
	@mkdir -p $(BUILD)
	$(CXX) $(FLAGS) -x c++ -c $< -o $@

-include $(OBJECTS:.o=.d)
