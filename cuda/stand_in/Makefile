# Builds $(OUT)/stand_in.so from our kernels in $(KERNELS) and candle's in $(CANDLE).
# cuda/check.sh sets these, and TOOLKIT.
HEADERS := $(TOOLKIT)/targets/x86_64-linux/include
FLAGS := -std=c++17 -fPIC -ffp-contract=off -fno-strict-aliasing -U_FORTIFY_SOURCE \
	-isystem $(HEADERS) -isystem $(HEADERS)/cccl -idirafter $(TOOLKIT)/include
# These make a call before each memory access, which memory.cpp checks.
CHECKED := -fsanitize=kernel-address,alignment --param asan-instrumentation-with-call-threshold=0 \
	--param asan-stack=0 --param asan-globals=0
OURS ?= $(OUT)

RUNTIME := $(addprefix $(OUT)/,$(addsuffix .o,blas driver memory nccl threads))
THEIRS := $(addprefix $(OUT)/candle_,$(addsuffix .o,affine binary cast fill indexing reduce ternary unary))

# The preprocessor finds the kernels' names, which macros hide.
define module
	$(CXX) $(FLAGS) -E -P -DMODULE=module -DSOURCE='"$<"' module.cpp \
		| grep -oP 'KERNEL_NAME_FOLLOWS\s+void\s+\K\w+' | sed 's/.*/ENROL(&)/' > $@.names
	$(CXX) $(FLAGS) $(1) -DMODULE=module_$(basename $(@F)) -DSOURCE='"$<"' -DNAMES='"$@.names"' -c module.cpp -o $@
endef

$(OURS)/stand_in.so: $(OURS)/ours.o $(THEIRS) $(RUNTIME)
	$(CXX) -shared -Wl,-Bsymbolic -Wl,--no-undefined $^ -o $@

$(OURS)/ours.o: $(KERNELS)/all.cu $(wildcard $(KERNELS)/*) module.cpp stand_in.h Makefile
	$(call module,-O1 -Wall -Werror -Wno-unknown-pragmas $(CHECKED))

$(OUT)/candle_%.o: $(CANDLE)/%.cu module.cpp stand_in.h Makefile
	$(call module,-O0 -w)

$(OUT)/%.o: %.cpp stand_in.h Makefile
	$(CXX) $(FLAGS) -O2 -Wall -Werror -c $< -o $@
