// The input's sections are a model's folder: the header of a safetensors file, its config.json, and perhaps an index
// that names the file "shard". If the header does not open an object, the input is the file itself.

#include "checks.h"
#include "input.h"
#include "scratch.h"

namespace miser::fuzz {

Result<Verdict> probe_safetensors(std::string_view input) {
  constexpr size_t kDataBytes = 1 << 16;
  const Scratch scratch;
  std::string file(input);
  if (input.starts_with('{')) {
    const std::string_view header = take_until(input, kSectionEnd);
    const uint64_t size = header.size();
    file.assign(reinterpret_cast<const char*>(&size), sizeof size).append(header).append(kDataBytes, '\x3C');
    scratch.put("config.json", take_until(input, kSectionEnd));
  } else {
    input = {};
  }
  if (!input.empty()) scratch.put("model.safetensors.index.json", input);
  scratch.put(input.empty() ? "model.safetensors" : "shard", file);
  MISER_ASSIGN(const auto checkpoint, weights::Checkpoint::open(scratch.path()));
  return probe_model(checkpoint);
}

}  // namespace miser::fuzz
