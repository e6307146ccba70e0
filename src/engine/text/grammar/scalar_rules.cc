#include "engine/text/grammar/scalar_rules.h"

#include "engine/text/grammar/pattern.h"

namespace miser::text::grammar {

Range counts_in(const Clause& clause, std::string_view least, std::string_view most) {
  Range counts = {0, kUnbounded};
  const auto read = [](const Json& count) {
    return static_cast<int32_t>(std::min<double>(count.get<double>(), kUnbounded));
  };
  for (const Subschema* schema : clause) {
    if (const Json* count = schema->get(least)) counts.first = std::max(counts.first, read(*count));
    if (const Json* count = schema->get(most)) counts.last = std::min(counts.last, read(*count));
  }
  return counts;
}

NumberRule ScalarRules::number(const Clause& clause) {
  NumberRule rule = {.integer = (types_of(clause) & kFraction) == 0};
  for (const Subschema* schema : clause) {
    if (const Json* bound = schema->get("minimum")) rule.at_least({Decimal::of(*bound)});
    if (const Json* bound = schema->get("exclusiveMinimum")) rule.at_least({Decimal::of(*bound), true});
    if (const Json* bound = schema->get("maximum")) rule.at_most({Decimal::of(*bound)});
    if (const Json* bound = schema->get("exclusiveMaximum")) rule.at_most({Decimal::of(*bound), true});
    if (schema->get("multipleOf") == nullptr) continue;
    const Decimal divisor = Decimal::of(*schema->get("multipleOf"));
    if (!NumberRule::can_divide_by(divisor)) {
      reader_.complain(*schema, "multipleOf", "must be positive, with digits that make at most 3600");
    } else if (rule.multiple_of && rule.multiple_of->compare(divisor) != 0) {
      reader_.complain(*schema, "multipleOf", "cannot be enforced beside another one");
    } else {
      rule.multiple_of = divisor;
    }
  }
  return rule;
}

const Dfa* ScalarRules::pattern(const Subschema& schema, std::string_view keyword, const std::string& source) {
  auto found = patterns_.find(source);
  if (found == patterns_.end())
    found = patterns_.emplace(source, compile_pattern(source, Match::anywhere, work_)).first;
  if (found->second.ok()) return &*found->second;
  reader_.complain(schema, keyword,
                   fmt::format("cannot be enforced: {} has {}", base::excerpt(source), found->second.error().message));
  return nullptr;
}

std::optional<StringRule> ScalarRules::string(const Clause& clause, std::optional<Dfa> characters,
                                              StringRule::Spelling spelling) {
  const auto narrow = [&](const Dfa* other) {
    if (other != nullptr && !work_.used_up()) characters = characters ? characters->both(*other, work_) : *other;
    if (other != nullptr && !characters) work_.spend(Work::kSteps);
  };
  for (const Subschema* schema : clause) {
    if (const Json* source = schema->get("pattern")) narrow(pattern(*schema, "pattern", *source));
    if (const Json* name = schema->get("format")) {
      const Dfa* const format = format_named(name->get_ref<const std::string&>());
      if (format == nullptr)
        reader_.complain(*schema, "format", fmt::format("is {}, which miser cannot enforce", base::excerpt(*name)));
      narrow(format);
    }
  }
  return StringRule::make(std::move(characters), counts_in(clause, "minLength", "maxLength"), spelling, work_);
}

}  // namespace miser::text::grammar
