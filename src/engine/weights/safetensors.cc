#include "engine/weights/safetensors.h"

#include <simdjson.h>

#include <cstring>
#include <set>
#include <vector>

namespace miser::weights {
namespace {

namespace dom = simdjson::dom;

Result<dom::object> parse_object(dom::parser& parser, const char* text, size_t size) {
  dom::object object;
  if (const auto error = parser.parse(text, size).get(object)) {
    return invalid("not a JSON object: {}", simdjson::error_message(error));
  }
  return object;
}

Result<std::vector<uint64_t>> sizes(std::string_view tensor, dom::element entry, const char* key) {
  const auto wrong = [&] { return invalid("tensor {} needs a list of whole numbers as {}", in_quotes(tensor), key); };
  dom::array items;
  if (entry[key].get(items) != simdjson::SUCCESS) return wrong();
  std::vector<uint64_t> values;
  for (const dom::element item : items) {
    if (item.get(values.emplace_back()) != simdjson::SUCCESS) return wrong();
  }
  return values;
}

Result<TensorType> dtype(std::string_view tensor, dom::element entry) {
  std::string_view name;
  if (entry["dtype"].get(name) != simdjson::SUCCESS) return invalid("tensor {} has no dtype", in_quotes(tensor));
  if (name == "F32") return TensorType::f32;
  if (name == "F16") return TensorType::f16;
  if (name == "BF16") return TensorType::bf16;
  if (tensor == "masked_embedding.token_ordering" && (name == "I32" || name == "I64"))
    return name == "I32" ? TensorType::i32 : TensorType::i64;
  return invalid("tensor {} has the unsupported type {}; supported: F32, F16, BF16", in_quotes(tensor),
                 in_quotes(name));
}

Status add_tensor(std::string_view name, dom::element entry, std::span<const std::byte> data, TensorSet& tensors) {
  if (name.ends_with("embeddings.position_ids")) return {};  // older BERT files store the numbers from 0 up
  MISER_ASSIGN(const TensorType type, dtype(name, entry));
  MISER_ASSIGN(const auto shape, sizes(name, entry, "shape"));
  MISER_ASSIGN(const auto offsets, sizes(name, entry, "data_offsets"));
  if (offsets.size() != 2) return invalid("tensor {} has {} data_offsets, not 2", in_quotes(name), offsets.size());
  MISER_ASSIGN(const Tensor* tensor, tensors.add(name, type, shape, data, offsets[0]));
  if (offsets[0] + tensor->bytes.size() != offsets[1]) {
    return invalid("tensor {} takes {} bytes by its shape, but its data_offsets are {} and {}", in_quotes(name),
                   tensor->bytes.size(), offsets[0], offsets[1]);
  }
  return {};
}

// The file is the header's size, the header, and the data.
Status add_tensors(std::span<const std::byte> file, TensorSet& tensors) {
  uint64_t size = 0;
  if (file.size() < sizeof size) return invalid("it has only {} bytes: the file is truncated", file.size());
  std::memcpy(&size, file.data(), sizeof size);
  const auto rest = file.subspan(sizeof size);
  if (size > kMaxSafetensorsHeaderBytes) return invalid("not a safetensors file: it claims a header of {} bytes", size);
  if (size > rest.size()) return invalid("its header of {} bytes runs past the end: the file is truncated", size);
  dom::parser parser;
  const auto header = parse_object(parser, reinterpret_cast<const char*>(rest.data()), size);
  if (!header.ok()) return header.error().within("header");
  for (const auto [name, entry] : *header) {
    if (name != "__metadata__") MISER_TRY(add_tensor(name, entry, rest.subspan(size), tensors));
  }
  return {};
}

Status add_file(const std::string& path, TensorSet& tensors) {
  MISER_ASSIGN(tensors.files.emplace_back(), map_weights(path));
  Status status = add_tensors(tensors.files.back()->bytes(), tensors);
  if (status.ok()) status = tensors.check_disjoint();
  return status.ok() ? status : status.error().within(path);
}

}  // namespace

Result<TensorSet> read_safetensors(const std::string& path) {
  TensorSet tensors;
  MISER_TRY(add_file(path, tensors));
  return tensors;
}

Result<TensorSet> read_sharded_safetensors(const std::string& index_path) {
  MISER_ASSIGN(const std::string text, base::read_text_file(index_path));
  dom::parser parser;
  const auto index = parse_object(parser, text.data(), text.size());
  if (!index.ok()) return index.error().within(index_path);
  dom::object shard_of;
  if ((*index)["weight_map"].get(shard_of) != simdjson::SUCCESS) return invalid("{} has no weight_map", index_path);

  const std::string folder = index_path.substr(0, index_path.rfind('/') + 1);
  TensorSet tensors;
  std::set<std::string_view> seen;
  for (const auto [name, entry] : shard_of) {
    std::string_view shard;
    if (entry.get(shard) != simdjson::SUCCESS || shard.find('/') != std::string_view::npos) {
      return invalid("{}: the shard of {} must be the name of a file beside the index", index_path, in_quotes(name));
    }
    if (seen.insert(shard).second) MISER_TRY(add_file(folder + std::string(shard), tensors));
    if (!tensors.by_name.contains(name)) {
      return invalid("{}: tensor {} is not in its shard {}", index_path, in_quotes(name), in_quotes(shard));
    }
  }
  return tensors;
}

}  // namespace miser::weights
