# Builds a libcuda.so that runs the kernels' source on the processor, so that the back end can be
# tested without a card. It needs g++ on Linux and x86-64 with AVX2. From the repository's root:
#
#     make -C crates/cuda/emulator
#     LD_LIBRARY_PATH=$PWD/target/emulator cargo test -p spillway-cuda -- --ignored

OUT := $(abspath ../../../target/emulator)
KERNELS := ../src/kernels
MODULES := $(basename $(notdir $(wildcard ../ptx/*.ptx)))
SOURCES := $(wildcard $(KERNELS)/*.cu* $(KERNELS)/blocks/*.cuh) hardware.cuh block.h
# A card faults on a misaligned access, so this does too.
CXXFLAGS := -std=c++20 -O2 -fPIC -fvisibility=hidden -march=x86-64-v3 -ffp-contract=off \
	-fno-strict-aliasing -fcf-protection=none -fsanitize=alignment,bounds -fno-sanitize-recover

$(OUT)/libcuda.so: $(MODULES:%=$(OUT)/%.module.o) $(OUT)/block.o $(OUT)/driver.o
	$(CXX) $(CXXFLAGS) -shared -Wl,-z,nodelete $^ -o $@

$(OUT)/%.o: %.cpp block.h | $(OUT)/kernels
	$(CXX) $(CXXFLAGS) -c $< -o $@

$(OUT)/%.module.o: $(OUT)/kernels
	$(CXX) $(CXXFLAGS) -DPTX='"$(abspath ../ptx/$*.ptx)"' -DDECODER=$(shell echo $* | tr a-z A-Z) \
		-x c++ -c $</$(if $(filter general,$*),general,quantized).cu -o $@

$(OUT)/kernels: $(SOURCES)
	rm -rf $@ && mkdir -p $(OUT) && cp -r $(KERNELS) $@ && cp hardware.cuh block.h $@
