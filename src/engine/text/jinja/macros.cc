#include <algorithm>

#include "engine/text/jinja/evaluator.h"

namespace miser::text::jinja {

Value Evaluator::define_macro(const Statement& definition, Scope& scope) {
  const auto invoke = [this, &definition, handle = scope.handle()](const Value& /*self*/, const Arguments& arguments) {
    const std::shared_ptr<Scope*> home = handle.lock();
    if (!home) fail("the macro '{}' is called after the block that defines it has ended", definition.macro->name);
    Scope inner(*home);
    bind_parameters(*definition.macro, arguments, inner);
    StrBuilder out;
    execute(definition.body, inner, out);
    return Value(out.str());
  };
  return make_function(definition.macro->name, invoke);
}

void Evaluator::bind_parameters(const Macro& macro, const Arguments& arguments, Scope& scope) {
  const std::vector<Parameter>& parameters = macro.parameters;
  ListBuilder varargs;
  for (size_t i = parameters.size(); i < arguments.positional.size(); ++i) varargs.add(arguments.positional[i]);
  if (macro.reads_varargs) {
    scope.set(kVarargsSymbol, varargs.list(List::Flavor::tuple));
  } else if (varargs.size() > 0) {
    fail("the macro '{}' takes at most {} arguments", macro.name, parameters.size());
  }

  const auto unfilled = parameters.begin() + std::min(std::ssize(parameters), std::ssize(arguments.positional));
  const auto kwargs = macro.reads_kwargs ? std::make_shared<Dict>() : nullptr;
  if (macro.reads_caller) scope.set(kCallerSymbol, Undefined{Str("caller")});
  for (const Dict::Entry& named : arguments.named) {
    const std::string_view name = named.key.as_str().view();
    spend(parameters.size());
    const auto has_name = [&](const Parameter& parameter) { return program_.names[parameter.symbol].text == name; };
    if (std::any_of(unfilled, parameters.end(), has_name)) continue;
    if (macro.reads_caller && name == "caller") {
      scope.set(kCallerSymbol, named.value);
    } else if (kwargs) {
      kwargs->set(named.key, named.value);
    } else {
      fail("the macro '{}' takes no argument {}", macro.name, quoted(named.key.as_str()));
    }
  }
  if (kwargs) scope.set(kKwargsSymbol, kwargs);

  // A default can read the parameters before it.
  for (size_t i = 0; i < parameters.size(); ++i) {
    const auto& [symbol, preset] = parameters[i];
    const std::string& name = program_.names[symbol].text;
    if (const Value* given = i < arguments.positional.size() ? &arguments.positional[i] : arguments.find(name)) {
      scope.set(symbol, *given);
    } else {
      scope.set(symbol, preset ? evaluate(*preset, scope) : Undefined{Str(name)});
    }
  }
}

}  // namespace miser::text::jinja
