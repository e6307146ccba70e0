#include "loop/traces/span_tree.h"

#include <algorithm>
#include <numeric>
#include <span>
#include <tuple>

namespace miser::traces {
namespace {

constexpr int64_t kRoundingNs = 1'000'000;             // some formats have whole milliseconds
constexpr int64_t kLongestBackoffNs = 60'000'000'000;  // a later try is a new request
constexpr int kNone = -1;

int64_t length_of(const LinkedSpan& span) { return span.end_ns - span.start_ns; }
double to_ms(int64_t ns) { return static_cast<double>(ns) / 1e6; }

// How far to move a span from another process so that it lies in its parent. A child cannot start before its parent,
// and a server's span lies within the call that it answers. Other children may well outlast their parents.
int64_t skew_of(const LinkedSpan& child, const LinkedSpan& parent) {
  const bool answers = child.role == Role::server;
  const bool fits = length_of(child) <= length_of(parent);
  // An HTTP client's span may end with the headers, while the server streams on, and a failed one by giving up.
  const bool may_outlast = !fits || (parent.span.kind == SpanKind::http && child.span.call.streamed == true);
  const bool is_late =
      child.start_ns > parent.end_ns + kRoundingNs || (child.end_ns > parent.end_ns + kRoundingNs && !may_outlast);
  if (child.start_ns >= parent.start_ns - kRoundingNs && !(answers && is_late && !parent.span.failed)) return 0;
  // The way there and the way back are taken to be equally long.
  const int64_t margin = answers && fits ? (length_of(parent) - length_of(child)) / 2 : 0;
  return parent.start_ns + margin - child.start_ns;
}

// No step recurses, since a trace may be as deep as it has spans.
class Linker {
 public:
  explicit Linker(SpanGroup group) : group_(std::move(group)), spans_(group_.spans), nodes_(spans_.size()) {}

  void add_trees(std::vector<SpanTree>& trees) {
    find_parents();
    cut_cycles();
    std::vector<int> tops;
    for (int i = 0; i < std::ssize(spans_); ++i)
      (nodes_[i].parent == kNone ? tops : children(nodes_[i].parent)).push_back(i);
    give_ends(tops);
    sort_by_start(tops);
    const bool all_serve = std::ranges::all_of(tops, [&](int top) { return spans_[top].role == Role::server; });
    for (size_t first = 0, next = 1; next <= tops.size(); ++next) {
      if (next < tops.size() && (all_serve ? is_orphan_of(spans_[tops[first]], spans_[tops[next]])
                                           : !ends_request(spans_[tops[next - 1]], spans_[tops[next]])))
        continue;
      trees.push_back(tree_of(std::span(tops).subspan(first, next - first)));
      first = next;
    }
  }

 private:
  struct Node {
    int parent = kNone;
    std::vector<int> children;
    int64_t shift_ns = 0;
    bool was_in_cycle = false;
    bool was_endless = false;
  };

  static bool ends_request(const LinkedSpan& one, const LinkedSpan& next) {
    return one.role == Role::attempt && (!one.span.failed || next.start_ns - one.end_ns > kLongestBackoffNs);
  }

  // A server's span that lost its parent is no request of its own while the true root is open.
  static bool is_orphan_of(const LinkedSpan& root, const LinkedSpan& other) {
    return root.parent_id == 0 && other.parent_id != 0 && other.start_ns < root.end_ns;
  }

  std::vector<int>& children(int index) { return nodes_[index].children; }

  void sort_by_start(std::vector<int>& indexes) const {
    std::ranges::sort(indexes, {}, [&](int i) { return std::tuple(spans_[i].start_ns, spans_[i].end_ns, i); });
  }

  void find_parents() {
    for (size_t i = 0; i < spans_.size(); ++i) {
      const auto found = std::ranges::lower_bound(spans_, spans_[i].parent_id, {}, &LinkedSpan::id);
      if (found == spans_.end() || found->id != spans_[i].parent_id) continue;
      nodes_[i].parent = static_cast<int>(found - spans_.begin());
    }
  }

  // The span of each cycle that starts first loses its parent.
  void cut_cycles() {
    std::vector<int> walk(spans_.size(), kNone);
    for (int start = 0; start < std::ssize(spans_); ++start) {
      int at = start;
      for (; at != kNone && walk[at] == kNone; at = nodes_[at].parent) walk[at] = start;
      if (at == kNone || walk[at] != start) continue;
      int first = at;
      for (int each = nodes_[at].parent; each != at; each = nodes_[each].parent) {
        if (spans_[each].start_ns < spans_[first].start_ns) first = each;
      }
      nodes_[first].parent = kNone;
      nodes_[first].was_in_cycle = true;
    }
  }

  // Parents before their children.
  std::vector<int> descend(std::vector<int> order) {
    for (size_t i = 0; i < order.size(); ++i) {
      const std::vector<int>& below = children(order[i]);
      order.insert(order.end(), below.begin(), below.end());
    }
    return order;
  }

  void give_ends(const std::vector<int>& tops) {
    const std::vector<int> order = descend(tops);
    for (auto each = order.rbegin(); each != order.rend(); ++each) {
      LinkedSpan& span = spans_[*each];
      if (span.end_ns >= span.start_ns) continue;
      nodes_[*each].was_endless = true;
      span.end_ns = span.start_ns;
      for (const int child : children(*each)) span.end_ns = std::max(span.end_ns, spans_[child].end_ns);
    }
  }

  // The span that names no parent, or else one that covers the others. If there is none, a new one does.
  int root_of(std::span<const int> tops, SpanTree& tree) {
    const auto names_none = [&](int top) { return spans_[top].parent_id == 0; };
    const int top =
        *std::ranges::max_element(tops, {}, [&](int i) { return std::pair(names_none(i), length_of(spans_[i])); });
    const auto is_within = [&](int other) {
      return (names_none(top) && !names_none(other)) || (spans_[other].start_ns >= spans_[top].start_ns - kRoundingNs &&
                                                         spans_[other].end_ns <= spans_[top].end_ns + kRoundingNs);
    };
    // Spans with the same missing parent are siblings, even if one covers the other.
    const auto is_below = [&](int other) {
      return other == top ||
             (is_within(other) && (names_none(top) || spans_[other].parent_id != spans_[top].parent_id));
    };
    tree.has_root = names_none(top);
    tree.is_open = nodes_[top].was_endless;
    top_ = top;
    int root = top;
    // Requests with one try and with several must look alike.
    if (spans_[top].role == Role::attempt || !std::ranges::all_of(tops, is_below)) root = add_root(tops);
    for (const int other : tops) {
      if (other == root) continue;
      children(root).push_back(other);
      tree.trace.repaired |= !names_none(other);
      tree.repairs.orphans += !names_none(other) && !nodes_[other].was_in_cycle && (root == top || tree.has_root);
    }
    return root;
  }

  int add_root(std::span<const int> tops) {
    const LinkedSpan& last = spans_[*std::ranges::max_element(tops, {}, [&](int i) { return spans_[i].end_ns; })];
    LinkedSpan root = {.start_ns = spans_[tops.front()].start_ns,
                       .end_ns = last.end_ns,
                       .span = {.name = group_.name.empty() ? "(no root span)" : group_.name,
                                .service = spans_[tops.front()].span.service,
                                .kind = SpanKind::chain,
                                .failed = last.span.failed,
                                .http_status = last.span.failed ? last.span.http_status : std::nullopt}};
    spans_.push_back(std::move(root));
    nodes_.emplace_back();
    return static_cast<int>(spans_.size() - 1);
  }

  void align(int index, int parent_index, Repairs& repairs) {
    LinkedSpan& child = spans_[index];
    const LinkedSpan& parent = spans_[parent_index];
    const auto move = [&](int64_t ns) {
      child.start_ns += ns;
      child.end_ns += ns;
      nodes_[index].shift_ns += ns;
    };
    if (child.role == Role::server || child.span.service != parent.span.service) {
      const int64_t skew = skew_of(child, parent);
      repairs.shifted += skew != 0;
      move(skew);
    } else {
      move(std::min(nodes_[parent_index].shift_ns, kLatestNs - child.end_ns));
    }
    const int64_t early = parent.start_ns - child.start_ns;
    if (early <= 0) return;
    repairs.clipped += early > kRoundingNs;
    child.start_ns = parent.start_ns;
    child.end_ns = std::max(child.end_ns, child.start_ns);
    run::Ms& first_token = child.span.call.first_token;
    if (first_token) first_token = std::max(*first_token - to_ms(early), 0.0);
  }

  // miser's own server exports the phases of a model call as child spans. They become the call's times.
  void fold_phases(int index) {
    Span& call = spans_[index].span;
    if (spans_[index].role != Role::server || call.call.model.empty()) return;
    std::erase_if(children(index), [&](int child) {
      const Span& phase = spans_[child].span;
      if (phase.kind != SpanKind::other || phase.service != call.service || !children(child).empty()) return false;
      if (phase.name == "queue") call.call.queue = to_ms(length_of(spans_[child]));
      if (phase.name == "prefill") call.call.prefill = to_ms(length_of(spans_[child]));
      return phase.name == "tokenize" || phase.name == "queue" || phase.name == "prefill" || phase.name == "upstream" ||
             phase.name == "decode";
    });
  }

  SpanTree tree_of(std::span<const int> tops) {
    SpanTree tree = {.trace = {.id = group_.id}};
    const int root = root_of(tops, tree);
    const int64_t origin = spans_[root].start_ns;
    tree.trace.started = to_ms(origin);
    // Depth first, as a waterfall lists them. Each entry has a span and its parent's place in the result.
    std::vector<std::pair<int, int>> order;
    for (std::vector<std::pair<int, int>> stack = {{root, kNone}}; !stack.empty();) {
      const int index = order.emplace_back(stack.back()).first;
      stack.pop_back();
      tree.repairs.cycles += nodes_[index].was_in_cycle;
      tree.repairs.endless += nodes_[index].was_endless;
      fold_phases(index);
      std::vector<int>& below = children(index);
      for (const int child : below) align(child, index, tree.repairs);
      sort_by_start(below);
      for (auto child = below.rbegin(); child != below.rend(); ++child) stack.emplace_back(*child, order.size() - 1);
    }
    tree.trace.repaired |= tree.repairs.cycles > 0;
    tree.trace.spans.reserve(order.size());
    for (const auto& [index, parent] : order) {
      if (index == top_) tree.top = static_cast<int>(tree.trace.spans.size());
      Span& span = tree.trace.spans.emplace_back(std::move(spans_[index].span));
      span.start = to_ms(spans_[index].start_ns - origin);
      span.end = to_ms(spans_[index].end_ns - origin);
      span.parent = parent;
    }
    return tree;
  }

  SpanGroup group_;
  std::vector<LinkedSpan>& spans_;
  std::vector<Node> nodes_;
  int top_ = 0;  // of the tree that is being made
};

}  // namespace

int64_t drop_duplicates(std::vector<LinkedSpan>& spans) {
  // Spans are large, so only their indexes are sorted.
  std::vector<size_t> order(spans.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t i) { return std::tuple(spans[i].id, -spans[i].end_ns, i); });
  std::vector<LinkedSpan> kept;
  kept.reserve(spans.size());
  for (const size_t i : order) {
    if (kept.empty() || kept.back().id != spans[i].id) kept.push_back(std::move(spans[i]));
  }
  spans = std::move(kept);
  return std::ssize(order) - std::ssize(spans);
}

void add_trees(SpanGroup group, std::vector<SpanTree>& trees) { Linker(std::move(group)).add_trees(trees); }

}  // namespace miser::traces
