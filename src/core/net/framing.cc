#include "core/net/framing.h"

#include <algorithm>
#include <utility>

#include "core/base/words.h"

namespace miser::net {
namespace {

Error oversized(std::string_view what, size_t limit) {
  return invalid("{} is longer than {}", what, base::format_bytes(static_cast<int64_t>(limit)));
}

}  // namespace

Status LineFramer::feed(std::string_view bytes, const OnLine& on_line) {
  size_t to_lf = 0;  // from the front of `bytes`, once it has been looked for
  while (!bytes.empty()) {
    if (to_lf == 0) to_lf = std::min(bytes.find('\n'), bytes.size());
    const size_t end = std::min(bytes.substr(0, to_lf).find('\r'), to_lf);
    if (partial_.size() + end > max_bytes_) return oversized("a line", max_bytes_);
    const bool second_half = std::exchange(after_cr_, end < to_lf) && to_lf == 0;
    if (end == bytes.size()) {
      partial_ += bytes;
      break;
    }
    if (!second_half) emit(bytes.substr(0, end), on_line);
    bytes.remove_prefix(end + 1);
    to_lf -= std::min(to_lf, end + 1);
  }
  return {};
}

void LineFramer::finish(const OnLine& on_line) {
  if (!partial_.empty()) emit("", on_line);
}

void LineFramer::emit(std::string_view line, const OnLine& on_line) {
  if (!partial_.empty()) line = partial_ += line;
  if (std::exchange(first_, false)) line = base::without_bom(line);
  on_line(line);
  partial_.clear();
}

Status SseFramer::feed(std::string_view bytes, const OnEvent& on_event) {
  MISER_TRY(lines_.feed(bytes, [&](std::string_view line) { take_line(line, on_event); }));
  if (too_large_) return oversized("an event", max_bytes_);
  return {};
}

void SseFramer::finish(const OnEvent& on_event) {
  lines_.finish([&](std::string_view line) { take_line(line, on_event); });
  take_line("", on_event);
}

void SseFramer::take_line(std::string_view line, const OnEvent& on_event) {
  if (too_large_) return;
  if (line.empty()) {
    if (!data_.empty()) on_event(type_, std::string_view(data_).substr(0, data_.size() - 1));
    type_.clear();
    data_.clear();
    return;
  }
  const std::string_view field = line.substr(0, line.find(':'));
  std::string_view value = line.substr(std::min(field.size() + 1, line.size()));
  if (value.starts_with(' ')) value.remove_prefix(1);
  if (field == "event") type_ = value;
  // The standard ignores these lines, but failures come in them. Older versions of llama-server have a field `error`,
  // and a proxy that fails in mid-stream writes its error's JSON bare.
  if (data_.empty() && field == "error" && !value.empty()) on_event("error", value);
  if (data_.empty() && line.starts_with('{') && line.ends_with('}')) on_event(type_, line);
  if (field != "data") return;
  too_large_ = data_.size() + value.size() > max_bytes_;
  data_.append(value).push_back('\n');
}

}  // namespace miser::net
