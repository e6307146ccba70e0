#pragma once

#include <string>
#include <vector>

#include "core/api/encoding.h"
#include "engine/model/encoder.h"
#include "engine/text/tokenizer.h"

namespace miser::runner {

struct EncoderLimits {
  int context = 0;
  int vocabulary = 0;
  bool truncate = false;  // for a request that does not say
};

struct EncoderOrder {
  std::vector<model::Encoder::Text> texts;
  int tokens = 0;
  std::vector<std::string> warnings;
};

// Tokenizes and frames each input. A control token typed in one stays text.
Result<EncoderOrder> encoder_order(const api::Encoding& encoding, const text::Tokenizer& tokenizer,
                                   const EncoderLimits& limits);

}  // namespace miser::runner
