# Checks of the engine's C that need no GPU. Run them with `make check-native` in the root.
ROOT = ../..
OUT = $(ROOT)/build/native
SOURCES = $(ROOT)/memotable/_native
CORE = $(addprefix $(SOURCES)/,image.c job.c kernels.c pages.c ring.c task.c workers.c)
PYTHON ?= python3
ARM64_CC ?= aarch64-linux-gnu-gcc
JOBS ?= 2000

FLAGS = -std=gnu11 -D_GNU_SOURCE -pthread -Wall -Wextra -Wshadow -Wconversion -Werror -I$(SOURCES)
INCLUDE = $(shell $(PYTHON) -c "import sysconfig; print(sysconfig.get_path('include'))")
EXTENSION = $(FLAGS) -O3 -shared -fPIC -DPy_LIMITED_API=0x030B0000 -isystem $(INCLUDE) $(SOURCES)/*.c
SANITIZE_thread = thread
SANITIZE_address = address,undefined

# Older sanitizers crash at start-up on kernels that randomize addresses widely, hence setarch.
RUN = $(shell setarch -R true 2>/dev/null && echo setarch -R) timeout 600

.PHONY: all warnings arm64 thread address interposer-thread interposer-address
all: warnings arm64 thread address interposer-thread interposer-address

warnings: | $(OUT)
	$(CC) $(EXTENSION) -o $(OUT)/engine.so

arm64: | $(OUT)
	$(ARM64_CC) $(EXTENSION) -o $(OUT)/engine-arm64.so

thread address: | $(OUT)
	$(CC) $(FLAGS) -O1 -g -fsanitize=$(SANITIZE_$@) -fno-sanitize-recover=all $(CORE) stress.c -lm \
		-o $(OUT)/stress-$@
	$(RUN) $(OUT)/stress-$@ $(JOBS)

# SCENARIOS= names some to run.
interposer-thread interposer-address: interposer-%:
	$(MAKE) -C interposer OUT=$(abspath $(OUT))/$@ SOURCES=$(abspath $(SOURCES)) \
		FLAGS="$(filter-out -I%,$(FLAGS))" SANITIZE=$(SANITIZE_$*)
	LD_LIBRARY_PATH=$(OUT)/$@ $(RUN) $(OUT)/$@/scenarios $(SCENARIOS)

$(OUT):
	mkdir -p $@
