#include "engine/text/jinja/failure.h"

namespace miser::text::jinja {

void throw_failure(Failure::Cause cause, int line, fmt::string_view message, fmt::format_args args) {
  throw Failure(cause, fmt::vformat(message, args), line);
}

void exceed(size_t limit, const char* unit) {
  throw Failure(Failure::Cause::limit, fmt::format("over the limit of {} {}", limit, unit));
}

}  // namespace miser::text::jinja
