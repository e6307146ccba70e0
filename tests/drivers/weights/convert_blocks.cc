// convert_blocks quantize|dequantize TYPE IN OUT
//
// Turns a file of float32 values into blocks, or back, and prints the CPU nanoseconds that a weight took.

#include <cstdio>
#include <ctime>
#include <vector>

#include "core/base/file.h"
#include "engine/weights/blocks.h"
#include "engine/weights/quantize.h"

int main(int count, char** words) {
  using namespace miser;
  MISER_CHECK(count == 5);
  const bool to_blocks = std::string_view(words[1]) == "quantize";
  const auto type = weights::type_named(words[2]);
  const auto file = base::MappedFile::open(words[3]);
  if (!type || !file.ok()) return 2;
  const std::vector<std::byte> in(file->bytes().begin(), file->bytes().end());
  const weights::TypeFacts& facts = weights::facts(*type);

  std::vector<float> values(to_blocks ? in.size() / sizeof(float)
                                      : in.size() / facts.block_bytes * facts.block_weights);
  std::vector<std::byte> blocks(weights::row_bytes(*type, std::ssize(values)));
  if (to_blocks) weights::dequantize(weights::TensorType::f32, in.data(), values);
  const std::clock_t start = std::clock();
  if (to_blocks) {
    weights::quantize(*type, values, blocks.data());
  } else {
    weights::dequantize(*type, in.data(), values);
  }
  std::printf("%.3f\n",
              1e9 * static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC / static_cast<double>(values.size()));
  const auto out = to_blocks ? std::as_bytes(std::span(blocks)) : std::as_bytes(std::span(values));
  return base::write_file(words[4], {reinterpret_cast<const char*>(out.data()), out.size()}).ok() ? 0 : 1;
}
