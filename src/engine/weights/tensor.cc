#include "engine/weights/tensor.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>

namespace miser::weights {
namespace {

static_assert(std::endian::native == std::endian::little, "tensors are used as they lie in their files");

constexpr std::array<TypeFacts, 14> kTypes = {{
    {TensorType::f32, "f32", 1, 4},
    {TensorType::f16, "f16", 1, 2},
    {TensorType::bf16, "bf16", 1, 2},
    {TensorType::q8_0, "q8_0", 32, 34},
    {TensorType::q6_k, "q6_k", 256, 210},
    {TensorType::q5_k, "q5_k", 256, 176},
    {TensorType::q5_1, "q5_1", 32, 24},
    {TensorType::q5_0, "q5_0", 32, 22},
    {TensorType::q4_k, "q4_k", 256, 144},
    {TensorType::q4_1, "q4_1", 32, 20},
    {TensorType::q4_0, "q4_0", 32, 18},
    {TensorType::iq4_nl, "iq4_nl", 32, 18},
    {TensorType::iq4_xs, "iq4_xs", 256, 136},
    {TensorType::q3_k, "q3_k", 256, 110},
}};

constexpr auto kFactsByValue = [] {
  std::array<TypeFacts, static_cast<size_t>(TensorType::bf16) + 1> table{};
  for (const TypeFacts& type : kTypes) table[static_cast<size_t>(type.type)] = type;
  table[static_cast<size_t>(TensorType::i32)] = {TensorType::i32, "i32", 1, 4};
  table[static_cast<size_t>(TensorType::i64)] = {TensorType::i64, "i64", 1, 8};
  return table;
}();

// Far more than any file holds, and small enough that a size in bytes cannot overflow.
constexpr uint64_t kMaxTensorWeights = uint64_t{1} << 48;

}  // namespace

std::span<const TypeFacts> all_types() { return kTypes; }

const TypeFacts& facts(TensorType type) { return kFactsByValue[static_cast<size_t>(type)]; }

std::optional<TensorType> type_named(std::string_view name) {
  const auto* found = std::ranges::find(kTypes, name, &TypeFacts::name);
  return found == kTypes.end() ? std::nullopt : std::optional(found->type);
}

Result<const Tensor*> TensorSet::add(std::string_view name, TensorType type, std::span<const uint64_t> shape,
                                     std::span<const std::byte> data, uint64_t offset) {
  if (name.empty()) return invalid("a tensor has an empty name");
  uint64_t weights = 1;
  for (const uint64_t size : shape) {
    if (size == 0 || size > kMaxTensorWeights / weights) {
      return invalid("tensor {} has the impossible dimension {}", in_quotes(name), size);
    }
    weights *= size;
  }
  const auto cols = static_cast<int64_t>(shape.empty() ? 1 : shape.back());
  const int64_t rows = static_cast<int64_t>(weights) / cols;
  if (cols % facts(type).block_weights != 0) {
    return invalid("tensor {} has rows of {} weights, but a {} block holds {}", in_quotes(name), cols, facts(type).name,
                   facts(type).block_weights);
  }
  const auto size = static_cast<uint64_t>(rows * row_bytes(type, cols));
  if (offset > data.size() || size > data.size() - offset) {
    return invalid("tensor {} needs {} bytes from offset {}, but the data ends at {}: the file is truncated or corrupt",
                   in_quotes(name), size, offset, data.size());
  }
  const auto [entry, is_new] = by_name.emplace(
      name, Tensor{std::string(name), type, rows, cols, data.subspan(offset, size), files.back().get()});
  if (!is_new) return invalid("tensor {} appears twice", in_quotes(name));
  return &entry->second;
}

Status TensorSet::check_disjoint() const {
  std::multimap<const std::byte*, const Tensor*> by_address;
  for (const auto& [name, tensor] : by_name) by_address.emplace(tensor.bytes.data(), &tensor);
  const Tensor* previous = nullptr;
  for (const auto& [start, tensor] : by_address) {
    if (previous && previous->file == tensor->file && start < previous->bytes.data() + previous->bytes.size()) {
      return invalid("tensors {} and {} overlap", in_quotes(previous->name), in_quotes(tensor->name));
    }
    previous = tensor;
  }
  return {};
}

Result<std::shared_ptr<const base::MappedFile>> map_weights(const std::string& path) {
  MISER_ASSIGN(auto file, base::MappedFile::open(path));
  const std::string_view content(reinterpret_cast<const char*>(file.bytes().data()), file.bytes().size());
  if (content.starts_with("version https://git-lfs")) {
    return invalid("{} is a git-LFS pointer, not the weights: run `git lfs pull` in its repository", path);
  }
  return std::make_shared<const base::MappedFile>(std::move(file));
}

std::string in_quotes(std::string_view name) {
  constexpr size_t kLongest = 100;
  std::string text = "\"";
  for (const char letter : name.substr(0, kLongest)) {
    const auto byte = static_cast<unsigned char>(letter);
    text += byte >= 0x20 && byte < 0x7f ? std::string(1, letter) : fmt::format("\\x{:02x}", byte);
  }
  return text + (name.size() > kLongest ? "...\"" : "\"");
}

}  // namespace miser::weights
