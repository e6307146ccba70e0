#pragma once

#include <initializer_list>
#include <memory>
#include <string_view>
#include <utility>

#include "core/base/result.h"
#include "loop/measure/workload/source.h"

namespace miser::measure {

inline constexpr int kDefaultReplyTokens = 256;  // the limit where neither the file nor an option has one
inline constexpr int kDefaultBlockTokens = 512;

// Reads `options.source`.
Result<std::shared_ptr<Source>> file_source(const WorkloadOptions& options);

// A usage error for the first flag that was given, since it means nothing for that kind of workload.
Status refuse_unused(std::string_view kind, std::initializer_list<std::pair<std::string_view, bool>> given);

}  // namespace miser::measure
