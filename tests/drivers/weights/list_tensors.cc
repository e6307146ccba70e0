// list_tensors CHECKPOINT...
//
// Prints a line for each checkpoint: "error" and why, or "ok" and each tensor's name, type, rows, columns and the sum
// of its bytes.

#include <fmt/core.h>

#include <cstdio>

#include "engine/weights/checkpoint.h"

namespace miser {
namespace {

Result<std::string> list_tensors(const std::string& path) {
  MISER_ASSIGN(const auto checkpoint, weights::Checkpoint::open(path));
  MISER_ASSIGN(const auto tensors, checkpoint.tensors());
  std::string line = "ok";
  for (const auto& [name, tensor] : tensors.by_name) {
    uint64_t sum = 0;
    for (const std::byte byte : tensor.bytes) sum += static_cast<uint8_t>(byte);
    line += fmt::format(" {}:{}:{}:{}:{}", weights::in_quotes(name), facts(tensor.type).name, tensor.rows, tensor.cols,
                        sum);
  }
  return line;
}

}  // namespace
}  // namespace miser

int main(int count, char** words) {
  for (const char* path : std::span(words, count).subspan(1)) {
    const auto line = miser::list_tensors(path);
    std::puts((line.ok() ? *line : "error " + line.error().message).c_str());
  }
}
