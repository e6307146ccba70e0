#pragma once

#include <string_view>

#include "engine/hub/hub.h"

namespace miser::cli {

inline constexpr std::string_view kDefaultModel = "HuggingFaceTB/SmolLM2-360M-Instruct";

// hub::resolve, with the progress of any download shown on standard error.
Result<hub::LocalModel> find_model(std::string_view model, hub::Need need);

}  // namespace miser::cli
