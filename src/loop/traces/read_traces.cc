#include "loop/traces/read_traces.h"

#include <algorithm>
#include <array>
#include <filesystem>

#include "core/base/file.h"
#include "core/base/words.h"
#include "loop/traces/assemble.h"
#include "loop/traces/formats/reading.h"

namespace miser::traces {
namespace {

using namespace std::string_view_literals;

constexpr size_t kSniffedBytes = size_t{16} << 20;  // a log may have many other lines before its first span
constexpr size_t kResidentBytes = size_t{16} << 20;
constexpr std::string_view kKnownFormats =
    "miser reads OTLP, OpenTelemetry's console output, and the JSON of Jaeger, Langfuse and LiteLLM";

enum class Encoding { text, protobuf, framed_protobuf };

Encoding encoding_of(std::string_view bytes) {
  // A request starts with its field 1, which is also a newline. Its spans lie in a field 2, which is in no text.
  const bool has_spans = bytes.substr(0, 1 << 16).find('\x12') != std::string_view::npos;
  if (has_spans && bytes.starts_with('\n')) return Encoding::protobuf;
  const bool is_framed = has_spans && bytes.size() > 4 && static_cast<uint8_t>(bytes[0]) < '\t' && bytes[4] == '\n';
  return is_framed ? Encoding::framed_protobuf : Encoding::text;
}

// Names the forms that hold traces, but must be converted first.
Status check_readable(std::string_view bytes) {
  if (bytes.starts_with("\x1f\x8b")) return invalid("it is compressed with gzip; unpack it first");
  if (constexpr auto kZstd = "\x28\xb5\x2f\xfd"sv; bytes.substr(0, 8).find(kZstd) != std::string_view::npos) {
    return invalid("it is compressed with zstd; unpack it, or turn off the exporter's compression");
  }
  if (bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff")) return invalid("it is UTF-16; save it as UTF-8");
  const std::string_view start = bytes.substr(0, size_t{1} << 16);
  const std::string_view header = start.substr(0, start.find('\n'));
  const auto has = [&](std::string_view word) { return header.find(word) != std::string_view::npos; };
  if (encoding_of(bytes) == Encoding::text && has(",") && !has("{") && (has("startTime") || has("start_time"))) {
    return invalid("it is a CSV table; export the traces as JSON or JSONL");
  }
  return {};
}

Error no_spans(const Reading& reading, const std::string& damage) {
  if (reading.damaged > 0) return invalid("no spans could be read: it is cut short or damaged at {}", damage);
  if (reading.unusable > 0) return invalid("none of its {} spans has ids and valid times", reading.unusable);
  return invalid("it holds no spans; {}", kKnownFormats);
}

// `progress` hears how far the bytes have been read.
Result<TraceSet> traces_in(std::string_view bytes, const std::function<void(const char*)>& progress) {
  bytes = base::without_bom(bytes);
  if (bytes.empty()) return invalid("the file is empty");
  MISER_TRY(check_readable(bytes));
  SpanGroups groups;
  Reading reading = {.sink = [&](SpanRecord&& record) { groups.add(std::move(record)); }, .progress = progress};
  const Encoding encoding = encoding_of(bytes);
  if (encoding == Encoding::protobuf) read_protobuf(bytes, reading);
  if (encoding == Encoding::framed_protobuf) read_framed_protobuf(bytes, reading);
  if (encoding == Encoding::text) MISER_TRY(read_json(bytes, reading));

  // Lines are counted in pieces, so that the file does not become resident again.
  std::string damage = fmt::format("byte {}", reading.first_damage);
  if (encoding == Encoding::text) {
    int64_t line = 1;
    for (size_t at = 0; at < reading.first_damage; at += kResidentBytes) {
      line += std::ranges::count(bytes.substr(at, std::min(kResidentBytes, reading.first_damage - at)), '\n');
      if (progress) progress(bytes.data() + at);
    }
    damage = fmt::format("line {}", line);
  }
  if (reading.spans == 0) return no_spans(reading, damage);
  TraceSet set = assemble(groups.take());
  set.format = base::join({reading.formats.begin(), reading.formats.end()}, " and ");
  note_unusable(set.notes, reading.unusable);
  add_note(set.notes, reading.damaged, "record is", "records are",
           fmt::format("cut short or damaged, {}at {}.", reading.damaged > 1 ? "the first " : "", damage));
  return set;
}

std::string_view text_in(const base::MappedFile& file) {
  return {reinterpret_cast<const char*>(file.bytes().data()), file.bytes().size()};
}

// Opening a named pipe would take its data, or wait for it.
bool is_regular(const std::string& path) {
  std::error_code error;
  return std::filesystem::is_regular_file(path, error);
}

Result<TraceSet> mapped_traces(const base::MappedFile& file) {
  size_t kept = 0;
  // A file may be larger than the memory that its traces take, so what has been read is let go.
  return traces_in(text_in(file), [&](const char* place) {
    const size_t at = place - text_in(file).data();
    kept = std::min(kept, at);
    if (at - kept < kResidentBytes) return;
    file.release(file.bytes().subspan(kept, at - kept));
    kept = at;
  });
}

}  // namespace

bool holds_traces(const std::string& path) {
  if (!is_regular(path)) return false;
  const Result<base::MappedFile> file = base::MappedFile::open(path);
  if (!file.ok()) return false;
  const std::string_view start = base::without_bom(text_in(*file)).substr(0, kSniffedBytes);
  const auto has = [](std::string_view text, std::string_view word) {
    return text.find(word) != std::string_view::npos;
  };
  if (has(start.substr(0, 100), "\"miser-run\"")) return false;
  if (encoding_of(start) != Encoding::text || !check_readable(start).ok()) return true;
  // Within a string, such as a kept prompt, the closing quote would be escaped.
  constexpr auto kMarks =
      std::to_array<std::string_view>({"\"resourceSpans\"", "\"startTime\"", "\"start_time\"", "\"startTimeUnixNano\"",
                                       "\"resource_spans\"", "\"observations\""});
  return std::ranges::any_of(kMarks, [&](std::string_view mark) { return has(start, mark); });
}

Result<TraceSet> parse_traces(std::string_view bytes) { return traces_in(bytes, nullptr); }

Result<TraceSet> read_traces(const std::string& path) {
  Result<TraceSet> set = Error();
  if (is_regular(path)) {
    MISER_ASSIGN(const base::MappedFile file, base::MappedFile::open(path));
    set = mapped_traces(file);
  } else {
    MISER_ASSIGN(const std::string piped, base::read_text_file(path));
    set = parse_traces(piped);
  }
  if (!set.ok()) return set.error().within(path);
  return set;
}

}  // namespace miser::traces
