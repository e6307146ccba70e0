#pragma once

#include "engine/model/block.h"

// The blocks with which a drafter begins and ends. Between them it has a decoder's usual sublayers.
namespace miser::model {

// Projects rows of [a token's embedding | the hidden state before it], which it finds in Buffers::projected, to the
// first residual.
struct DraftInputSpec {
  int model_width = 0;  // of each half
  Name embedding_norm;  // these two may be empty
  Name state_norm;
  Name projection;
};

std::unique_ptr<Block> draft_input(const Scope& scope, const DraftInputSpec& spec);

// Samples a draft token. Its hidden states are the input states of the next.
struct DraftHeadSpec {
  Name norm;
  Name output;  // a whole tensor's name. Without it, the model's own output matrix serves

  // Without it the hidden states are the norm's results.
  Name state_projection;
  int model_width = 0;

  // With active clusters, only the tokens of the best so many are scored.
  int clusters = 0;
  int active_clusters = 0;
  Name centroids;
  Name token_order;  // a whole tensor's name: the tokens of the first cluster, then of the second, and so on
};

// The config gives the vocabulary.
std::unique_ptr<Head> draft_head(const Scope& scope, const DraftHeadSpec& spec);

}  // namespace miser::model
