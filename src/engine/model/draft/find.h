#pragma once

#include <string>

#include "engine/model/family.h"

// How a network gets its drafter.
namespace miser::model {

// From the checkpoint's layer for multi-token prediction, if it has one. The model runs without it too, so a problem
// with its tensors becomes one of the network's notes.
void find_draft_layer(const Family& family, const weights::TensorSet& tensors, bool is_gguf, Network& network);

// From an assistant model, which must fit the model of `family`.
Status find_assistant(const weights::Checkpoint& assistant, const weights::TensorSet& tensors, const Family& family,
                      Network& network);

// An assistant cannot run by itself.
Status refuse_assistant(const Family& family, const std::string& path);

}  // namespace miser::model
