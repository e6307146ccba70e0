# Short names for CMake's presets and the scripts; docs/development.md describes them.
.PHONY: all run deb check test lint format sanitize test-setup idle-checks build-asan build-tsan
.NOTPARALLEL:

all:
	@scripts/setup
	@test -f build/release/build.ninja -a -z "$(CUDA)" || cmake --preset release $(if $(CUDA),-DMISER_CUDA=$(CUDA))
	cmake --build --preset release --target miser

run: all
	build/release/miser serve $(MODEL) $(ARGS)

deb: all
	cpack --config build/release/CPackConfig.cmake

check:
	@scripts/setup check
	cmake --preset release -DMISER_TESTS=ON
	cmake --build --preset release --target unit_tests
	ctest --preset release --no-tests=error --parallel 2

test: test-setup
	@# Python's packages are mostly waited for, so they come while the compiler works.
	trap 'kill 0' INT; scripts/setup test & setup=$$!; cmake --build --preset release; built=$$?; wait $$setup && exit $$built
	ctest --preset release --no-tests=error --parallel 2
	@# The end-to-end tests leave a core idle much of the time, and the other checks run only then.
	trap 'kill 0' INT; chrt --idle 0 $(MAKE) idle-checks >build/checks.log 2>&1 & checks=$$!; \
	MISER_BUILD_DIR=build/release build/venv/bin/pytest; tests=$$?; \
	wait $$checks; checked=$$?; cat build/checks.log; exit $$((tests || checked))
	ctest --preset asan --no-tests=error --parallel 2

idle-checks: build-asan
	scripts/lint

build-asan build-tsan: build-%:
	cmake --preset $*
	cmake --build --preset $* --target unit_tests

lint: test-setup
	@scripts/setup test
	cmake --build --preset release --target commit
	scripts/lint

format:
	@scripts/setup test
	scripts/lint --format

sanitize: test-setup build-asan build-tsan
	ctest --preset asan --no-tests=error --parallel 2
	ctest --preset tsan --no-tests=error --parallel 2

test-setup:
	@NO_PYTHON=1 scripts/setup test
	cmake --preset release -DMISER_TESTS=ON -DMISER_WERROR=ON
