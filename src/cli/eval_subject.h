#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/base/json.h"
#include "core/base/settings.h"

// What `miser eval` examines, for each of its parts.
namespace miser::cli {

struct Subject {
  std::string given;  // MODEL or URL, as typed
  bool is_url = false;
  // The command's settings. In the reference's, each --reference-NAME has taken the place of --NAME.
  base::Settings settings;

  std::string name() const;  // without secrets
};

struct Subjects {
  Subject model;
  std::optional<Subject> reference;
};

// What one part of the command found.
struct EvalPart {
  Json json;
  std::string text;
  Status status;  // the exit status, once all is printed
};

// --reference with its own settings, and those of an endpoint and an engine.
std::vector<const base::Setting*> subject_settings();

// A usage error if one of `unused` was given although it does not apply: "--NAME applies only OTHERWISE".
Status refuse_unless(bool applies, const std::vector<const base::Setting*>& unused, const base::Settings& settings,
                     std::string_view otherwise);

// A setting that applies to neither is an error.
Result<Subjects> subjects_from(const std::string& operand, const base::Settings& settings);

}  // namespace miser::cli
