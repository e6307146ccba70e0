// fuzzer --target=NAME [libFuzzer's flags] [FOLDER or FILE...]

#include <cstdio>
#include <cstdlib>
#include <optional>

#include "mutator.h"
#include "target.h"

namespace {

miser::fuzz::Probe* probe = nullptr;
std::optional<miser::fuzz::Mutator> mutator;

}  // namespace

extern "C" {

size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

int LLVMFuzzerInitialize(int* argc, char*** argv) {
  for (const miser::fuzz::Target& target : miser::fuzz::kTargets) {
    if (*argc < 2 || (*argv)[1] != fmt::format("--target={}", target.name)) continue;
    probe = target.probe;
    mutator.emplace(miser::fuzz::read_corpus("seeds", target.name));
    return 0;
  }
  fmt::print(stderr, "the first argument must be --target=NAME, for a folder in tests/fuzz/seeds\n");
  std::exit(2);
}

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const auto verdict = probe({reinterpret_cast<const char*>(data), size});
  if (verdict.ok()) return 0;
  fmt::print(stderr, "ERROR: a property is broken: {}\n", verdict.error().message);
  std::abort();
}

size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size, unsigned seed) {
  std::minstd_rand dice(seed);
  std::string input(reinterpret_cast<const char*>(data), size);
  const unsigned way = dice() % 8;
  if (way == 0) {
    mutator->change_bytes(input, dice);
  } else if (way < 4 || !mutator->change_json(input, dice)) {
    return LLVMFuzzerMutate(data, size, max_size);
  }
  return input.copy(reinterpret_cast<char*>(data), max_size);
}
}
