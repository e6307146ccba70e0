#include "cli/command.h"

#include <algorithm>

#include "cli/common_settings.h"
#include "cli/reference.h"

namespace miser::cli {

const std::vector<Command>& commands() {
  static const std::vector<Command> all = {
      serve_command(),
      edge_command(),
      chat_command(),
      pull_command(),
      tokenize_command(),
      bench_command(),
      shrink_command(),
      measure_command(),
      isolate_command(),
      eval_command(),
      reassess_command(),
      tune_command(),
      demo_command(),
      report_command(),
      doctor_command(),
      completion_command(),
      {.name = "settings",
       .summary = "Print the reference of all commands and settings, as Markdown.",
       .run =
           [](const std::vector<std::string>&, const base::Settings&) {
             fmt::print("{}", reference_page(commands()));
             return Status();
           }},
  };
  return all;
}

std::vector<const base::Setting*> keys_of(const Command& command) {
  std::vector<const base::Setting*> keys = command.settings;
  std::erase(keys, &kConfig);
  if (reads_models(command)) keys.push_back(&kModels);
  return keys;
}

std::vector<const base::Setting*> foreign_keys(const Command& command) {
  std::vector<const base::Setting*> others;
  // Not all commands share a file, or a server would pass over `model` and `timeout`, which are a client's.
  for (const Command& other : commands()) {
    if (other.name == "edge" || command.name == "edge") continue;
    if (reads_models(other) == reads_models(command)) std::ranges::copy(keys_of(other), std::back_inserter(others));
  }
  return others;
}

}  // namespace miser::cli
