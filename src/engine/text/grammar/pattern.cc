#include "engine/text/grammar/pattern.h"

#include <algorithm>
#include <mutex>

#include "engine/text/grammar/pattern_syntax.h"

namespace miser::text::grammar {
namespace {

constexpr size_t kMostNfaStates = 50'000;

// Thompson's construction, built from the end backwards.
class Nfa {
 public:
  static constexpr int kAccept = 0;

  // The state from which `pattern` leads to `then`.
  int before(const Pattern& pattern, int then) {
    if (too_large()) return then;
    switch (pattern.kind) {
      case Pattern::Kind::sequence:
        std::for_each(pattern.parts.rbegin(), pattern.parts.rend(), [&](auto& part) { then = before(part, then); });
        return then;
      case Pattern::Kind::choice: {
        std::vector<int> starts;
        for (const Pattern& part : pattern.parts) starts.push_back(before(part, then));
        return add({nullptr, std::move(starts)});
      }
      case Pattern::Kind::repeat:
        return before_repeat(pattern, then);
      default:
        return add({&pattern, {then}});
    }
  }

  bool too_large() const { return states_.size() > kMostNfaStates; }

  std::optional<Dfa> determinize(int start, Work& work) {
    using Key = std::pair<bool, std::vector<int>>;  // whether nothing has been read, and the states
    return Dfa::explore(Key(true, closure({start}, true, false, work)), work, [&](const Key& key, const auto& go) {
      const auto& [at_start, states] = key;
      std::vector<std::pair<int32_t, int>> bounds;  // from a character on, a state is entered, or as ~state left
      for (const int state : states) {
        if (state == kAccept) continue;
        for (const Range range : states_[state].test->characters) {
          bounds.insert(bounds.end(), {{range.first, state}, {range.last + 1, ~state}});
        }
      }
      std::ranges::sort(bounds);
      std::vector<int> targets;
      for (size_t i = 0; i + 1 < bounds.size() && work.spend(1); ++i) {
        const auto [from, state] = bounds[i];
        if (state >= 0) {
          targets.push_back(states_[state].next[0]);
        } else {
          targets.erase(std::ranges::find(targets, states_[~state].next[0]));
        }
        if (targets.empty() || bounds[i + 1].first == from) continue;
        go({from, bounds[i + 1].first - 1}, Key(false, closure(targets, false, false, work)));
      }
      return std::ranges::count(closure(states, at_start, true, work), kAccept) > 0;
    });
  }

 private:
  struct State {
    const Pattern* test = nullptr;  // of a character or a position; without one, `next` is reached for free
    std::vector<int> next;
    int seen = 0;
  };

  int add(State state) {
    states_.push_back(std::move(state));
    return static_cast<int>(states_.size()) - 1;
  }

  int before_repeat(const Pattern& repeat, int then) {
    const Pattern& part = repeat.parts[0];
    int start = then;
    if (repeat.most == kUnbounded) {
      start = add({});
      const int again = before(part, start);
      states_[start].next = {again, then};
    } else {
      for (int i = repeat.least; i < repeat.most && !too_large(); ++i) start = add({{}, {before(part, start), then}});
    }
    for (int i = 0; i < repeat.least && !too_large(); ++i) start = before(part, start);
    return start;
  }

  std::vector<int> closure(std::vector<int> open, bool at_start, bool at_end, Work& work) {
    std::vector<int> waiting;
    for (++round_; !open.empty(); work.spend(1)) {
      const int id = open.back();
      open.pop_back();
      State& state = states_[id];
      if (std::exchange(state.seen, round_) == round_) continue;
      const auto is = [&](Pattern::Kind kind) { return state.test != nullptr && state.test->kind == kind; };
      if (id == kAccept || is(Pattern::Kind::characters) || (is(Pattern::Kind::end) && !at_end)) {
        waiting.push_back(id);
      } else if (at_start || !is(Pattern::Kind::start)) {
        open.insert(open.end(), state.next.begin(), state.next.end());
      }
    }
    std::ranges::sort(waiting);
    return waiting;
  }

  std::vector<State> states_ = {State()};
  int round_ = 0;
};

std::map<std::string_view, std::string> format_patterns() {
  const std::string leap_year = R"((\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00))";
  const std::string date = R"((([1-9]\d{3}|0[1-9]\d\d)-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|)"
                           R"((0[13578]|1[02])-31)|)" +
                           leap_year + "-02-29)";
  const std::string clock = R"(([01]\d|2[0-3]):[0-5]\d)";
  const std::string time = clock + R"(:[0-5]\d(\.\d{1,9})?(Z|[+-])" + clock + ")";
  const std::string span = R"(T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S))";
  const std::string label = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,39}[a-zA-Z0-9])?";
  const std::string word = "[a-zA-Z0-9]+(-[a-zA-Z0-9]+)*";
  const std::string octet = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
  const std::string group = "[0-9a-fA-F]{1,4}";
  std::string ipv6 = fmt::format("({0}:){{7}}{0}|::(({0}:){{0,6}}{0})?|({0}:){{7}}:", group);
  for (int before = 1; before < 7; ++before) {
    ipv6 += fmt::format("|({0}:){{{1}}}:(({0}:){{0,{2}}}{0})?", group, before, 6 - before);
  }
  const std::string path = R"(([\w.~!$&'()*+,;=:@-]|%[0-9a-fA-F]{2}))";
  return {{"date", date},
          {"time", time},
          {"date-time", date + "T" + time},
          {"duration", R"(P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)()" + span + ")?|" + span + R"(|\d+W))"},
          {"email", R"([\w%+'-]+(\.[\w%+'-]+)*@()" + word + R"(\.)+[a-zA-Z]{2,24})"},
          {"hostname", "(" + label + R"(\.){0,5})" + label},
          {"ipv4", "(" + octet + R"(\.){3})" + octet},
          {"ipv6", ipv6},
          {"uuid", "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"},
          {"uri", fmt::format(R"([a-zA-Z][a-zA-Z0-9+.-]*:(//({1}(\.{1})*(:\d{{1,4}})?)?(/{0}*)*|{0}+(/{0}*)*))"
                              R"((\?({0}|[/?])*)?(#({0}|[/?])*)?)",
                              path, word)}};
}

}  // namespace

Result<Dfa> compile_pattern(std::string_view source, Match match, Work& work) {
  MISER_ASSIGN(const Pattern pattern, parse_pattern(source));
  const Pattern margin = {.kind = Pattern::Kind::repeat,
                          .parts = {{Pattern::Kind::characters, {kAllCharacters.begin(), kAllCharacters.end()}}},
                          .most = match == Match::anywhere ? kUnbounded : 0};
  Nfa nfa;
  const int start = nfa.before(margin, nfa.before(pattern, nfa.before(margin, Nfa::kAccept)));
  // One pattern that explodes must leave work for the rest of its schema.
  const int64_t share = work.left() / 2;
  Work own(share);
  std::optional<Dfa> dfa = nfa.too_large() ? std::nullopt : nfa.determinize(start, own);
  work.spend(share - own.left() + std::ssize(source) + (nfa.too_large() ? int64_t{kMostNfaStates} : 0));
  if (!dfa) return invalid("too many states; minLength and maxLength cost less than counted repeats");
  return *std::move(dfa);
}

const Dfa* format_named(std::string_view name) {
  static const std::map<std::string_view, std::string> kPatterns = format_patterns();
  static std::map<std::string_view, Dfa> compiled;
  static std::mutex mutex;
  const auto found = kPatterns.find(name);
  if (found == kPatterns.end()) return nullptr;
  const std::lock_guard lock(mutex);
  if (Work work; !compiled.contains(name)) {
    compiled.emplace(found->first, *compile_pattern(found->second, Match::whole, work));
  }
  return &compiled.at(name);
}

}  // namespace miser::text::grammar
