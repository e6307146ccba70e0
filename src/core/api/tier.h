#pragma once

namespace miser::api {

// OpenAI's service tiers, the most urgent first.
enum class Tier { priority, standard, flex };

}  // namespace miser::api
