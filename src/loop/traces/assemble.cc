#include "loop/traces/assemble.h"

#include <algorithm>
#include <utility>

#include "core/base/result.h"
#include "loop/traces/span_tree.h"

namespace miser::traces {
namespace {

size_t memory_of(const Span& span) {
  return sizeof(LinkedSpan) + span.name.size() + span.service.size() + span.call.model.size() +
         sizeof(uint32_t) * (span.input.hashes.size() + span.output.hashes.size());
}

// Where spans of one name were seen.
struct Places {
  int64_t as_root = 0;    // without a parent id
  int64_t on_top = 0;     // of a trace whose root is not there
  int64_t elsewhere = 0;  // below a span of another name
};

// A trace whose top span names a parent that is not there is whole if that parent is a caller's, such as a load
// generator's. But it may be a piece of a request whose root was lost, or had not ended when the file was written, and
// it would then pass for a fast request. Other traces tell which: there, a piece's top span lies below another.
int64_t drop_fragments(std::vector<SpanTree>& trees) {
  std::unordered_map<std::string, Places> by_name;
  for (const SpanTree& tree : trees) {
    if (!tree.has_root) ++by_name[tree.trace.spans[tree.top].name].on_top;
  }
  if (by_name.empty()) return 0;
  for (const SpanTree& tree : trees) {
    const std::vector<Span>& spans = tree.trace.spans;
    if (tree.top != 0 && !tree.has_root) continue;
    for (const Span& span : spans) {
      const auto found = by_name.find(span.name);
      if (found == by_name.end()) continue;
      found->second.as_root += span.parent < 0 && tree.has_root;
      found->second.elsewhere += span.name != spans[0].name;
    }
  }
  const auto is_fragment = [&](const SpanTree& tree) {
    if (tree.has_root) return false;
    const Places& places = by_name.at(tree.trace.spans[tree.top].name);
    return places.elsewhere > places.as_root && 10 * places.elsewhere >= places.on_top;
  };
  return std::ranges::all_of(trees, is_fragment) ? 0 : std::erase_if(trees, is_fragment);
}

}  // namespace

void SpanGroups::add(SpanRecord&& record, int64_t stamp) {
  const auto found = by_id_.find(record.trace_id);
  SpanGroup& group = found != by_id_.end() ? *found->second : groups_.emplace_back();
  if (group.spans.empty()) {
    group.id = std::move(record.trace_id);
    by_id_.emplace(group.id, &group);
  }
  if (group.name.empty()) group.name = std::move(record.trace_name);
  group.stamp = stamp;
  // Most traces are small, and doubling their room would waste a third of the memory.
  if (const size_t size = group.spans.size(); size == group.spans.capacity()) group.spans.reserve(size + size / 4 + 2);
  group.has_root |= record.linked.parent_id == 0;
  const size_t bytes = memory_of(record.linked.span) + (group.spans.empty() ? sizeof(group) + group.id.size() : 0);
  group.bytes += bytes;
  bytes_ += bytes;
  group.spans.push_back(std::move(record.linked));
}

void SpanGroups::drop_oldest() {
  bytes_ -= groups_.front().bytes;
  by_id_.erase(groups_.front().id);
  groups_.pop_front();
}

std::deque<SpanGroup> SpanGroups::take() {
  by_id_ = {};
  bytes_ = 0;
  return std::exchange(groups_, {});
}

void add_note(std::vector<std::string>& notes, int64_t count, std::string_view one, std::string_view many,
              std::string_view rest) {
  if (count > 0) notes.push_back(fmt::format("{} {} {}", count, count == 1 ? one : many, rest));
}

void note_unusable(std::vector<std::string>& notes, int64_t spans) {
  add_note(notes, spans, "span was", "spans were", "skipped for lack of ids or valid times.");
}

TraceSet assemble(std::deque<SpanGroup> groups) {
  std::vector<SpanTree> trees;
  trees.reserve(groups.size());
  int64_t duplicates = 0;
  for (; !groups.empty(); groups.pop_front()) {
    duplicates += drop_duplicates(groups.front().spans);
    add_trees(std::move(groups.front()), trees);
  }
  const int64_t fragments = drop_fragments(trees);
  const auto is_open = [](const SpanTree& tree) { return tree.is_open; };
  const int64_t open = std::ranges::all_of(trees, is_open) ? 0 : std::erase_if(trees, is_open);

  TraceSet set{.left_out = static_cast<size_t>(fragments + open)};
  Repairs total;
  int64_t rootless = 0;
  set.traces.reserve(trees.size());
  for (SpanTree& tree : trees) {
    total += tree.repairs;
    rootless += tree.top != 0 && !tree.has_root;
    set.traces.push_back(std::move(tree.trace));
  }
  std::ranges::stable_sort(set.traces, {}, [](const Trace& trace) { return std::tie(trace.started, trace.id); });
  std::vector<std::string>& notes = set.notes;
  add_note(notes, fragments, "trace was", "traces were", "left out, since the root span is missing.");
  add_note(notes, open, "trace was", "traces were", "left out, since the root span has no valid end.");
  add_note(notes, rootless, "trace has", "traces have", "no root span, and may have taken longer than the spans show.");
  add_note(notes, duplicates, "duplicate span was", "duplicate spans were", "dropped.");
  add_note(notes, total.orphans, "span was", "spans were", "put below the root, since the parent is missing.");
  add_note(notes, total.cycles, "cycle of parents was", "cycles of parents were", "cut.");
  add_note(notes, total.endless, "span has", "spans have", "no valid end, so only the children's time counts.");
  add_note(notes, total.shifted, "span was", "spans were", "moved into the parent, since the two clocks differ.");
  add_note(notes, total.clipped, "span was", "spans were", "cut to start no earlier than the parent.");
  return set;
}

}  // namespace miser::traces
