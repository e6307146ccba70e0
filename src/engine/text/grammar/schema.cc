#include "engine/text/grammar/schema.h"

#include <algorithm>

#include "engine/text/grammar/members.h"

namespace miser::text::grammar {
namespace {

constexpr int64_t kNodeSteps = 4;

unsigned hints_of(const Clause& clause) {
  unsigned hints = 0;
  for (const Subschema* schema : clause) hints |= schema->hints;
  return hints;
}

}  // namespace

std::string laid_out(const Json& value) {
  if (!value.is_structured()) return base::to_text(value);
  std::string text;
  for (const auto& [key, member] : value.items()) {
    text += (text.empty() ? "" : ", ") + (value.is_object() ? base::to_text(key) + ": " : "") + laid_out(member);
  }
  return value.is_object() ? "{" + text + "}" : "[" + text + "]";
}

// One schema's. A conjunction gets its node when it is first met and is filled in later, so references may go round.
class SchemaCompiler::Values {
 public:
  Values(SchemaCompiler& compiler, const Json& schema, std::string path)
      : grammar_(compiler.grammar_),
        work_(compiler.work_),
        shared_(compiler.shared_),
        reader_(schema, std::move(path), work_),
        scalars_(reader_, work_) {}

  Compiled compile(unsigned types) && {
    const NodeId root = add(any_of({&reader_.root()}, types));
    while (!open_.empty() && !work_.used_up()) {
      const auto [node, all] = std::move(open_.back());
      open_.pop_back();
      grammar_.set(node, any_of(all, kAnyType));
    }
    return {root, reader_.complaints()};
  }

 private:
  NodeId add(Node node) {
    work_.spend(kNodeSteps);
    return grammar_.add(std::move(node));
  }

  // Nothing from `make` means that it was too much work.
  NodeId shared(const std::string& description, const auto& make) {
    if (const auto found = shared_.find(description); found != shared_.end()) return found->second;
    std::optional<Node> node = make();
    if (node) return shared_[description] = add(*std::move(node));
    work_.spend(Work::kSteps);
    return add(Choice());
  }

  NodeId mark(const std::string& text) {
    return shared(text, [&] { return Node(Literal{text}); });
  }

  NodeId value(const Conjunction& all) {
    std::vector<int> key;
    for (const Subschema* schema : all) {
      if (schema->types != kAnyType || !schema->keywords.empty()) key.push_back(schema->id);
    }
    std::ranges::sort(key);
    const auto [entry, is_new] = values_.try_emplace(std::move(key));
    if (is_new) open_.emplace_back(entry->second = add(Choice()), all);
    return entry->second;
  }

  Choice any_of(const Conjunction& all, unsigned wanted) {
    Choice choice;
    for (const Clause& clause : reader_.alternatives(all)) {
      if (work_.used_up()) break;
      unsigned types = types_of(clause) & wanted;
      if (const auto values = values_of(clause)) {
        choice.parts.push_back(one_of(*values, clause, types));
        continue;
      }
      // Whoever lists properties and no type wants an object, although any string would be valid.
      if (types == kAnyType && hints_of(clause) != 0) types = hints_of(clause);
      if ((types & kNull) != 0) choice.parts.push_back(mark("null"));
      if ((types & kBoolean) != 0) choice.parts.insert(choice.parts.end(), {mark("true"), mark("false")});
      if ((types & kNumber) != 0) choice.parts.push_back(number(scalars_.number(clause)));
      if ((types & kString) != 0) choice.parts.push_back(string(clause));
      if ((types & kArray) != 0) choice.parts.push_back(array(clause));
      if ((types & kObject) != 0) choice.parts.push_back(object(members_of(clause, reader_, scalars_, work_)));
    }
    return choice;
  }

  NodeId one_of(const std::vector<const Json*>& values, const Clause& clause, unsigned types) {
    unsigned present = 0;
    for (const Json* each : values) present |= type_of(*each) & types;
    const unsigned ruled = present & hints_of(clause);
    for (const Subschema* schema : clause) {
      if ((schema->hints & ruled & (kArray | kObject)) == 0) continue;
      reader_.complain(*schema, "",
                       "cannot be enforced: it has rules for arrays or objects beside an enum or const of them");
    }
    const auto strings = (ruled & kString) != 0 ? scalars_.string(clause) : std::nullopt;
    const bool rules_numbers = (ruled & kNumber) != 0;
    const NodeId numbers = rules_numbers ? number(scalars_.number(clause)) : 0;
    std::vector<Symbols> words;
    for (const Json* each : values) {
      if (work_.used_up() || (type_of(*each) & types) == 0) continue;
      if (strings && each->is_string() && !strings->accepts(each->get_ref<const std::string&>())) continue;
      if (rules_numbers && each->is_number() &&
          !std::get<Bytes>(grammar_[numbers]).dfa.accepts(bytes_of(Decimal::of(*each).text())))
        continue;
      work_.spend(2 * std::ssize(words.emplace_back(bytes_of(laid_out(*each)))));
    }
    return add(Bytes{Dfa::words(std::move(words))});
  }

  NodeId number(const NumberRule& rule) {
    return shared(rule.key(), [&]() -> std::optional<Node> {
      std::optional<Dfa> digits = rule.compile(work_);
      return digits ? std::optional(Bytes{*std::move(digits)}) : std::nullopt;
    });
  }

  NodeId quoted(StringRule rule, const std::string& after) {
    return add(Sequence{{mark("\""), add(Characters{std::move(rule)}), mark("\"" + after)}});
  }

  NodeId string(const Clause& clause) {
    std::optional<StringRule> rule = scalars_.string(clause);
    return rule ? quoted(*std::move(rule), "") : add(Choice());
  }

  // Goes on with `count.first` to `count.last` more of a list's items.
  NodeId more(NodeId item, Range count, bool is_first) {
    count.first = std::max(count.first, 0);
    const NodeId later = add(Sequence{{mark(", "), item}});
    if (!is_first || count.last == 0) return add(Repeat{later, count});
    const Range rest = {std::max(count.first - 1, 0), count.last == kUnbounded ? kUnbounded : count.last - 1};
    const NodeId some = add(Sequence{{item, add(Repeat{later, rest})}});
    return count.first > 0 ? some : add(Choice{{some, mark("")}});
  }

  NodeId item(const Clause& clause, size_t index) {
    Conjunction all;
    for (const Subschema* schema : clause) {
      if (const Json* first = schema->get("prefixItems"); first != nullptr && index < first->size()) {
        all.push_back(&reader_.child(*schema, fmt::format("prefixItems[{}]", index), (*first)[index]));
      } else if (const Json* rest = schema->get("items")) {
        all.push_back(&reader_.child(*schema, "items", *rest));
      }
    }
    return value(all);
  }

  NodeId array(const Clause& clause) {
    const auto [least, most] = counts_in(clause, "minItems", "maxItems");
    int listed = 0;
    for (const Subschema* schema : clause) {
      if (const Json* first = schema->get("prefixItems")) listed = std::max(listed, std::min<int>(first->size(), most));
    }
    NodeId rest = more(item(clause, listed), {least - listed, most == kUnbounded ? most : most - listed}, listed == 0);
    for (int index = listed - 1; index >= 0 && !work_.used_up(); --index) {
      rest = add(Sequence{{mark(index == 0 ? "" : ", "), item(clause, index), rest}});
      if (index >= least) rest = add(Choice{{rest, mark("")}});
    }
    return add(Sequence{{mark("["), rest, mark("]")}});
  }

  NodeId object(Members members) {
    const auto [least, most] = members.count;
    if (!members.possible) return add(Choice());
    Choice kinds;
    for (Members::Unnamed& kind : members.unnamed) {
      kinds.parts.push_back(add(Sequence{{quoted(std::move(kind.name), ": "), value(kind.value)}}));
    }
    const NodeId unnamed = add(std::move(kinds));
    // rests[n] goes on after n members. Without a maximum, counting stops where it no longer matters.
    const int counted = std::min<int>(members.named.size(), most == kUnbounded ? std::max(least, 1) : most);
    std::vector<NodeId> rests;
    for (int n = 0; n <= counted; ++n) {
      // Two unnamed members might have one name, so only one counts towards a minimum.
      rests.push_back(least - n > 1 ? add(Choice())
                                    : more(unnamed, {least - n, most == kUnbounded ? most : most - n}, n == 0));
    }
    for (auto member = members.named.rbegin(); member != members.named.rend() && !work_.used_up(); ++member) {
      const NodeId name = add(Literal{base::to_text(member->name) + ": "});
      const NodeId held = value(member->value);
      for (int n = 0; n <= counted; ++n) {
        Choice ways;
        if (n < most)
          ways.parts.push_back(add(Sequence{{mark(n == 0 ? "" : ", "), name, held, rests[std::min(n + 1, counted)]}}));
        if (!member->required) ways.parts.push_back(rests[n]);
        rests[n] = add(std::move(ways));
      }
    }
    return add(Sequence{{mark("{"), rests[0], mark("}")}});
  }

  Grammar& grammar_;
  Work& work_;
  std::map<std::string, NodeId>& shared_;
  SchemaReader reader_;
  ScalarRules scalars_;
  std::map<std::vector<int>, NodeId> values_;
  std::vector<std::pair<NodeId, Conjunction>> open_;
};

SchemaCompiler::Compiled SchemaCompiler::add(const Json& schema, std::string path, unsigned types) {
  return Values(*this, schema, std::move(path)).compile(types);
}

}  // namespace miser::text::grammar
