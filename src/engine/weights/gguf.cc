#include "engine/weights/gguf.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <limits>

namespace miser::weights {
namespace {

using Value = GgufMetadata::Value;
using enum GgufMetadata::Code;

struct ValueType {
  std::string_view name;
  size_t bytes;  // for a string or an array, the fewest
};

constexpr std::array<ValueType, 13> kValueTypes = {{{"uint8", 1},
                                                    {"int8", 1},
                                                    {"uint16", 2},
                                                    {"int16", 2},
                                                    {"uint32", 4},
                                                    {"int32", 4},
                                                    {"float32", 4},
                                                    {"bool", 1},
                                                    {"string", 8},
                                                    {"array", 12},
                                                    {"uint64", 8},
                                                    {"int64", 8},
                                                    {"float64", 8}}};

constexpr uint32_t kSigned = 1 << i8 | 1 << i16 | 1 << i32 | 1 << i64;
constexpr uint32_t kIntegers = kSigned | 1 << u8 | 1 << u16 | 1 << u32 | 1 << u64;
constexpr uint32_t kNumbers = kIntegers | 1 << f32 | 1 << f64;

constexpr int kMaxArrayDepth = 8;
constexpr uint32_t kMaxDimensions = 4;

// Reads forwards. Once the bytes have run out it gives zeros and empty views, and is no longer ok().
class Cursor {
 public:
  explicit Cursor(std::span<const std::byte> bytes) : next_(bytes.data()), left_(bytes.size()) {}

  bool ok() const { return ok_; }
  std::span<const std::byte> rest() const { return {next_, left_}; }

  std::string_view take(uint64_t size) {
    ok_ = ok_ && size <= left_;
    if (!ok_) return {};
    left_ -= size;
    return {reinterpret_cast<const char*>(std::exchange(next_, next_ + size)), size};
  }

  template <class T>
  T read() {
    T value{};
    if (const auto bytes = take(sizeof value); ok_) std::memcpy(&value, bytes.data(), sizeof value);
    return value;
  }

  std::string_view text() { return take(read<uint64_t>()); }

 private:
  const std::byte* next_;
  size_t left_;
  bool ok_ = true;
};

Error cut_short() { return invalid("the header runs past the end of the file, which is truncated or corrupt"); }

Result<Value> read_value(Cursor& in, uint32_t type, int depth) {
  if (depth > kMaxArrayDepth) return invalid("arrays are nested more than {} deep", kMaxArrayDepth);
  Value value{type, type == array};
  if (value.is_array) {
    value.type = in.read<uint32_t>();
    value.count = in.read<uint64_t>();
  }
  if (value.type >= kValueTypes.size()) return invalid("unknown value type {}", value.type);
  const auto start = in.rest();
  if (value.count > start.size() / kValueTypes[value.type].bytes) return cut_short();
  if (value.type == array) {
    for (uint64_t i = 0; i < value.count; ++i) MISER_TRY(read_value(in, array, depth + 1));
  } else if (value.type == string) {
    for (uint64_t i = 0; i < value.count && in.ok(); ++i) in.text();
  } else {
    in.take(value.count * kValueTypes[value.type].bytes);
  }
  if (!in.ok()) return cut_short();
  value.bytes = start.first(start.size() - in.rest().size());
  return value;
}

// A uint64 beyond the range of int64 saturates.
int64_t integer_at(const Value& value, size_t index) {
  const size_t size = kValueTypes[value.type].bytes;
  uint64_t bits = 0;
  std::memcpy(&bits, value.bytes.data() + index * size, size);
  const size_t unused = 64 - 8 * size;
  if ((kSigned >> value.type & 1) != 0) return static_cast<int64_t>(bits << unused) >> unused;
  return static_cast<int64_t>(std::min<uint64_t>(bits, std::numeric_limits<int64_t>::max()));
}

double number_at(const Value& value, size_t index) {
  Cursor in(value.bytes.subspan(index * kValueTypes[value.type].bytes));
  if (value.type == f32) return in.read<float>();
  return value.type == f64 ? in.read<double>() : static_cast<double>(integer_at(value, index));
}

Result<TensorType> tensor_type(std::string_view tensor, uint32_t code) {
  for (const TypeFacts& type : all_types()) {
    if (static_cast<uint32_t>(type.type) == code) return type.type;
  }
  for (const TensorType type : {TensorType::i32, TensorType::i64}) {
    if (static_cast<uint32_t>(type) == code && tensor == "masked_embd_ordering") return type;
  }
  std::vector<std::string_view> supported;
  for (const TypeFacts& type : all_types()) supported.push_back(type.name);
  static constexpr std::pair<uint32_t, std::string_view> kOthers[] = {
      {9, "q8_1"},   {10, "q2_k"},  {15, "q8_k"},  {16, "iq2_xxs"},  {17, "iq2_xs"},   {18, "iq3_xxs"},
      {19, "iq1_s"}, {21, "iq3_s"}, {22, "iq2_s"}, {24, "i8"},       {25, "i16"},      {26, "i32"},
      {27, "i64"},   {28, "f64"},   {29, "iq1_m"}, {31, "q4_0_4_4"}, {32, "q4_0_4_8"}, {33, "q4_0_8_8"},
      {34, "tq1_0"}, {35, "tq2_0"}, {39, "mxfp4"}, {40, "nvfp4"},    {41, "q1_0"}};
  std::string name = fmt::format("number {}", code);
  for (const auto& [other, other_name] : kOthers) {
    if (other == code) name = other_name;
  }
  return invalid("tensor {} has the unsupported type {}; supported: {}", in_quotes(tensor), name,
                 fmt::join(supported, ", "));
}

struct TensorEntry {
  std::string_view name;
  std::vector<uint64_t> shape;  // outermost first
  TensorType type = TensorType::f32;
  uint64_t offset = 0;
};

Result<TensorEntry> read_entry(Cursor& in) {
  TensorEntry entry{in.text()};
  const auto dimensions = in.read<uint32_t>();
  if (dimensions > kMaxDimensions) {
    return invalid("tensor {} has {} dimensions; the most is {}", in_quotes(entry.name), dimensions, kMaxDimensions);
  }
  entry.shape.resize(dimensions);
  for (uint32_t i = dimensions; i > 0; --i) entry.shape[i - 1] = in.read<uint64_t>();
  const auto code = in.read<uint32_t>();
  entry.offset = in.read<uint64_t>();
  if (!in.ok()) return cut_short();
  MISER_ASSIGN(entry.type, tensor_type(entry.name, code));
  return entry;
}

Result<int64_t> integer_or(const GgufMetadata& metadata, std::string_view key, int64_t absent) {
  return metadata.has(key) ? metadata.integer(key) : absent;
}

std::string part_suffix(int64_t index, int64_t count) { return fmt::format("-{:05}-of-{:05}.gguf", index + 1, count); }

}  // namespace

bool GgufMetadata::has(std::string_view key) const { return values_.contains(key); }

Result<Value> GgufMetadata::find(std::string_view key, bool is_array, uint32_t type_mask,
                                 std::string_view expected) const {
  const auto found = values_.find(key);
  if (found == values_.end()) return invalid("the GGUF key {} is missing", key);
  const Value& value = found->second;
  if (value.is_array == is_array && (type_mask >> value.type & 1) != 0) return value;
  return invalid("the GGUF key {} must be {}, not {}{}", key, expected, value.is_array ? "an array of " : "",
                 kValueTypes[value.type].name);
}

Result<bool> GgufMetadata::flag(std::string_view key) const {
  MISER_ASSIGN(const Value value, find(key, false, 1 << boolean, "a bool"));
  return integer_at(value, 0) != 0;
}

Result<int64_t> GgufMetadata::integer(std::string_view key) const {
  MISER_ASSIGN(const Value value, find(key, false, kIntegers, "an integer"));
  return integer_at(value, 0);
}

Result<double> GgufMetadata::number(std::string_view key) const {
  MISER_ASSIGN(const Value value, find(key, false, kNumbers, "a number"));
  return number_at(value, 0);
}

Result<std::string_view> GgufMetadata::text(std::string_view key) const {
  MISER_ASSIGN(const Value value, find(key, false, 1 << string, "a string"));
  return Cursor(value.bytes).text();
}

Result<std::vector<int64_t>> GgufMetadata::integers(std::string_view key) const {
  MISER_ASSIGN(const Value value, find(key, true, kIntegers | 1 << boolean, "an array of integers"));
  std::vector<int64_t> items(value.count);
  for (size_t i = 0; i < items.size(); ++i) items[i] = integer_at(value, i);
  return items;
}

Result<std::vector<float>> GgufMetadata::numbers(std::string_view key) const {
  MISER_ASSIGN(const Value value, find(key, true, kNumbers, "an array of numbers"));
  std::vector<float> items(value.count);
  for (size_t i = 0; i < items.size(); ++i) items[i] = static_cast<float>(number_at(value, i));
  return items;
}

Result<std::vector<std::string_view>> GgufMetadata::texts(std::string_view key) const {
  MISER_ASSIGN(const Value value, find(key, true, 1 << string, "an array of strings"));
  std::vector<std::string_view> items(value.count);
  Cursor in(value.bytes);
  for (std::string_view& item : items) item = in.text();
  return items;
}

Result<GgufFile> GgufFile::open(const std::string& path) {
  GgufFile file;
  file.path_ = path;
  MISER_ASSIGN(file.file_, map_weights(path));
  if (const Status read = file.read_header(); !read.ok()) return read.error().within(path);
  return file;
}

Status GgufFile::read_header() {
  Cursor in(file_->bytes());
  if (in.take(4) != "GGUF") return invalid("not a GGUF file: it does not start with \"GGUF\"");
  const auto version = in.read<uint32_t>();
  tensor_count_ = in.read<uint64_t>();
  const auto keys = in.read<uint64_t>();
  if (!in.ok()) return cut_short();
  if (version == 2 << 24 || version == 3 << 24) return invalid("big-endian GGUF files are not supported");
  if (version != 2 && version != 3) return invalid("GGUF version {} is not supported; supported: 2, 3", version);
  if (keys > kMaxGgufKeys) return invalid("it claims {} keys; the most is {}", keys, kMaxGgufKeys);
  for (uint64_t i = 0; i < keys; ++i) {
    const std::string_view key = in.text();
    const auto type = in.read<uint32_t>();
    if (!in.ok()) return cut_short();
    if (key.empty()) return invalid("key number {} is empty", i + 1);
    const auto value = read_value(in, type, 0);
    if (!value.ok()) return value.error().within("key " + in_quotes(key));
    if (!metadata_.values_.emplace(key, *value).second) return invalid("key {} appears twice", in_quotes(key));
  }
  after_metadata_ = in.rest();
  return {};
}

Status GgufFile::add_tensors(TensorSet& tensors) const {
  if (tensor_count_ > kMaxGgufTensors) {
    return invalid("it claims {} tensors; the most is {}", tensor_count_, kMaxGgufTensors);
  }
  MISER_ASSIGN(const int64_t stated, integer_or(metadata_, "general.alignment", kGgufAlignment));
  const auto alignment = static_cast<uint64_t>(stated);
  if (stated < 0 || !std::has_single_bit(alignment)) {
    return invalid("general.alignment must be a power of two, not {}", stated);
  }
  Cursor in(after_metadata_);
  std::vector<TensorEntry> entries;
  for (uint64_t i = 0; i < tensor_count_; ++i) {
    MISER_ASSIGN(entries.emplace_back(), read_entry(in));
  }
  const uint64_t header_bytes = file_->bytes().size() - in.rest().size();
  const auto data = in.rest().subspan(std::min<uint64_t>(-header_bytes % alignment, in.rest().size()));
  tensors.files.push_back(file_);
  for (const TensorEntry& entry : entries) {
    if (entry.offset % alignment != 0) {
      return invalid("tensor {} has the offset {}, which is not a multiple of the alignment {}", in_quotes(entry.name),
                     entry.offset, alignment);
    }
    MISER_TRY(tensors.add(entry.name, entry.type, entry.shape, data, entry.offset));
  }
  return {};
}

Status GgufFile::add_later_parts(TensorSet& tensors) const {
  MISER_ASSIGN(const int64_t count, integer_or(metadata_, "split.count", 1));
  if (count <= 1) return {};
  const std::string first = part_suffix(0, count);
  MISER_ASSIGN(const int64_t own_index, metadata_.integer("split.no"));
  if (own_index != 0 || !path_.ends_with(first)) {
    return invalid("this is one of {} parts: name the first, whose name must end in {}", count, first);
  }
  for (int64_t index = 1; index < count; ++index) {
    MISER_ASSIGN(const GgufFile part, open(path_.substr(0, path_.size() - first.size()) + part_suffix(index, count)));
    const auto stated = part.metadata_.integer("split.no");
    if (!stated.ok() || *stated != index) return invalid("{} is not part {} by its split.no", part.path_, index + 1);
    if (const Status added = part.add_tensors(tensors); !added.ok()) return added.error().within(part.path_);
  }
  const auto found = std::ssize(tensors.by_name);
  MISER_ASSIGN(const int64_t expected, integer_or(metadata_, "split.tensors.count", found));
  if (found != expected) return invalid("its parts hold {} tensors, but split.tensors.count is {}", found, expected);
  return {};
}

Result<TensorSet> GgufFile::tensors() const {
  TensorSet tensors;
  Status status = add_tensors(tensors);
  if (status.ok()) status = add_later_parts(tensors);
  if (status.ok()) status = tensors.check_disjoint();
  if (!status.ok()) return status.error().within(path_);
  return tensors;
}

}  // namespace miser::weights
