# `make` builds libPLUGIN_NAME.so and checks it on the simulator, which needs no ROCm.

# The aqlhook that generated this project. If it no longer exists, the one on PATH is used.
AQLHOOK ?= 'PROGRAM_PATH'
CFLAGS ?= -O2 -g -Wall -Wextra -Wno-unused-parameter

.PHONY: test clean

test: libPLUGIN_NAME.so
	"$$(command -v $(AQLHOOK) || echo aqlhook)" check ./$<

libPLUGIN_NAME.so: plugin.c aqlhook.h
	$(CC) $(CPPFLAGS) $(CFLAGS) -shared -fPIC -fvisibility=hidden $(LDFLAGS) -o $@ $< $(LDLIBS)

clean:
	rm -f libPLUGIN_NAME.so
