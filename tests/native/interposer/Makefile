# Builds the scenarios and the libraries that they load, for the Makefile above.
FAKE = ../../fake_cuda
ENGINE = $(addprefix $(SOURCES)/,allocations.c copies.c cuda.c image.c interposer.c job.c kernels.c \
	pages.c pressure.c rebind.c registrations.c ring.c ring_pool.c siblings.c tuning.c workers.c)
CHECKED = $(CC) $(FLAGS) -O1 -g -fsanitize=$(SANITIZE) -fno-sanitize-recover=all
PLAIN = $(CC) $(FLAGS) -O2 -shared -fPIC
DRIVER = $(OUT)/libcuda.so.1

BINDING_lazy = -Wl,-z,lazy,-z,norelro
BINDING_relro = -fno-plt -Wl,-z,now,-z,relro
HOOK_dlsym = -DHOOKS_DLSYM

all: $(addprefix $(OUT)/,scenarios libclient-lazy.so libclient-relro.so libquota-symbols.so \
	libquota-dlsym.so)

# Without -fPIC, the linker would move the engine's table of real functions into the program.
$(OUT)/scenarios: $(wildcard *.[ch]) $(OUT)/libengine.so $(DRIVER)
	$(CHECKED) -fPIC -pie -iquote $(SOURCES) -iquote $(FAKE) *.c -L$(OUT) -lengine $(DRIVER) -ldl -o $@

# The interposer leaves its own library's data alone, so it cannot be part of the program.
$(OUT)/libengine.so: $(ENGINE) libraries/idle.c $(wildcard $(SOURCES)/*.h) | $(OUT)
	$(CHECKED) -shared -fPIC -iquote $(SOURCES) $(filter %.c,$^) -lm -ldl -o $@

$(DRIVER): $(wildcard $(FAKE)/*.[ch]) | $(OUT)
	$(CHECKED) -Wno-unused-parameter -shared -fPIC -fvisibility=hidden \
		-Wl,-Bsymbolic,-soname,libcuda.so.1 $(FAKE)/*.c -o $@

$(OUT)/libclient-%.so: libraries/client.c driver.h $(DRIVER)
	$(PLAIN) $(BINDING_$*) $< $(DRIVER) -ldl -o $@

$(OUT)/libquota-%.so: libraries/quota.c driver.h | $(OUT)
	$(PLAIN) $(HOOK_$*) $< -ldl -o $@

$(OUT):
	mkdir -p $@
