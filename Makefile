# Short names for CMake's presets and the scripts; docs/development.md describes them.
.PHONY: all run test lint format sanitize test-setup
.NOTPARALLEL:

all:
	@scripts/setup
	@test -f build/release/build.ninja || cmake --preset release
	cmake --build --preset release --target miser

run: all
	build/release/miser serve $(MODEL) $(ARGS)

test: test-setup
	cmake --build --preset release
	ctest --preset release --no-tests=error
	MISER_BUILD_DIR=build/release build/venv/bin/pytest
	scripts/lint

lint: test-setup
	scripts/lint

format:
	@scripts/setup test
	scripts/lint --format

sanitize:
	@scripts/setup test
	for preset in asan tsan; do \
	  cmake --preset $$preset && cmake --build --preset $$preset && ctest --preset $$preset || exit 1; \
	done

test-setup:
	@scripts/setup test
	cmake --preset release -DMISER_TESTS=ON -DMISER_WERROR=ON
