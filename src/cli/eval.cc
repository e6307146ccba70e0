#include "cli/command.h"
#include "cli/common_settings.h"
#include "cli/eval_tasks.h"

namespace miser::cli {
namespace {

Status evaluate(const std::vector<std::string>& operands, const base::Settings& settings) {
  if (!wants_tasks(settings)) return failure(ErrorKind::usage, "there is nothing to evaluate; give --tasks FILE");
  MISER_ASSIGN(const Subjects subjects, subjects_from(operands[0], settings));
  MISER_ASSIGN(EvalPart tasks, eval_tasks(subjects, settings));
  if (settings.toggle(kJson)) {
    const Json document = {{"model", subjects.model.name()},
                           {"reference", subjects.reference ? Json(subjects.reference->name()) : Json()},
                           {"tasks", std::move(tasks.json)}};
    // Escaping all but ASCII keeps a model's control characters off a terminal.
    fmt::print("{}\n", document.dump(-1, ' ', true, Json::error_handler_t::replace));
  } else {
    fmt::print("{}", tasks.text);
  }
  return tasks.status;
}

}  // namespace

Command eval_command() {
  std::vector<const base::Setting*> settings = task_settings();
  for (const base::Setting* setting : subject_settings()) settings.push_back(setting);
  settings.insert(settings.end(), {&kJson, &kConfig});
  return {
      .name = "eval",
      .summary = "Measure the quality of a model or an endpoint, alone or against a reference.",
      .operand = "MODEL|URL",
      .min_operands = 1,
      .max_operands = 1,
      .settings = settings,
      .run = evaluate,
  };
}

}  // namespace miser::cli
