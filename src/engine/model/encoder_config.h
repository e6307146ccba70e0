#pragma once

#include <string>
#include <vector>

#include "core/api/service.h"
#include "engine/weights/checkpoint.h"

namespace miser::model {

// How a family of encoders names its tensors. A layer's names follow `layer`, its number and a dot.
struct EncoderNames {
  std::string_view prefix;  // of all but the head's, if the model has a head
  std::string_view layer;
  std::string_view query, key, value, attention_output, attention_norm, up, down, output_norm;
  std::string_view head_dense, head_output;
};

// BERT and its kin, with what sentence-transformers' files add.
struct EncoderConfig {
  enum class Pooling { first, mean, max };

  std::string family;
  EncoderNames names;
  int layers = 0;
  int width = 0;
  int inner_width = 0;
  int heads = 0;
  int positions = 0;       // rows of their table
  int first_position = 0;  // RoBERTa counts from past its padding token
  int segments = 0;        // rows of their table; 0 for none
  int context = 0;
  float norm_epsilon = 0;

  api::Head head;
  Pooling pooling = Pooling::first;
  bool normalizes = false;
  bool head_uses_relu = false;  // else tanh
  std::vector<std::string> notes;
};

bool is_encoder(const weights::Checkpoint& checkpoint);
Result<EncoderConfig> read_encoder_config(const weights::Checkpoint& checkpoint);

}  // namespace miser::model
