#include "engine/text/tokenizer/quote.h"

#include "core/base/json.h"

namespace miser::text::tokenizer {

std::string quote(std::string_view text) { return base::excerpt(Json(text)); }

}  // namespace miser::text::tokenizer
