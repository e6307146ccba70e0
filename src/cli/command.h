#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/base/result.h"
#include "core/base/settings.h"

namespace miser::cli {

// One subcommand. Each but `settings` is made in a file of its name.
struct Command {
  std::string_view name;
  std::string_view summary;
  std::string_view operand;  // names the positional arguments in help: "MODEL"
  int min_operands = 0;
  int max_operands = 0;
  std::vector<const base::Setting*> settings;
  // An error is printed as one line, and sets the exit status.
  Status (*run)(const std::vector<std::string>& operands, const base::Settings& settings) = nullptr;
};

Command serve_command();
Command edge_command();
Command chat_command();
Command pull_command();
Command tokenize_command();
Command bench_command();
Command shrink_command();
Command measure_command();
Command isolate_command();
Command eval_command();
Command reassess_command();
Command tune_command();
Command demo_command();
Command report_command();
Command doctor_command();
Command completion_command();

const std::vector<Command>& commands();

// What a config file may hold for this command, and what it may hold for others.
std::vector<const base::Setting*> keys_of(const Command& command);
std::vector<const base::Setting*> foreign_keys(const Command& command);

}  // namespace miser::cli
