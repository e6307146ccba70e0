#pragma once

#include <array>
#include <map>
#include <optional>
#include <unordered_map>
#include <vector>

#include "engine/text/grammar/grammar.h"

namespace miser::text::grammar {

// Follows a grammar byte by byte. A state is the set of all readings of the text so far, each a stack. States and moves
// are made as they are first needed, so a second visit costs one look-up. For one thread at a time.
class Automaton {
 public:
  using State = int32_t;
  static constexpr State kDead = 0;
  static constexpr int kInterrupt = 256;  // a symbol beside the bytes

  // A state's readings, by how they treat tokens of plain characters.
  struct Split {
    int run = 0;           // some reading takes all of up to this many characters
    State others = kDead;  // those that have to be asked token by token
  };

  // The grammar must outlive this.
  explicit Automaton(const Grammar& grammar);

  State start();
  State copy_of(const Automaton& other, State state);

  State next(State state, int symbol) {
    const State known = moves_[state][symbol];
    return known != kUnknown ? known : find_move(state, symbol);
  }
  State next(State state, std::string_view bytes);

  bool may_end(State state) const { return state != kDead && threads_[state]->front() == kBottom; }
  bool must_end(State state) const { return may_end(state) && threads_[state]->size() == 1; }
  bool is_free(State state) const;  // one of its readings is in free text
  std::optional<uint8_t> only_byte(State state) const;
  Split split(State state, int longest_run);

  size_t bytes() const;  // of memory, roughly

 private:
  using FrameId = int32_t;
  static constexpr FrameId kBottom = 0;  // under every stack: the text is complete
  static constexpr State kUnknown = -1;

  struct Frame {
    NodeId node = 0;
    FrameId below = kBottom;
    StringRule::Place at;  // other nodes use only `state`

    bool operator==(const Frame&) const = default;
  };
  struct FrameHash {
    size_t operator()(const Frame& frame) const;
  };

  FrameId intern(const Frame& frame);
  State intern(std::vector<FrameId> threads);
  State find_move(State state, int symbol);
  std::optional<Frame> advance(Frame frame, int symbol) const;
  State settle(std::vector<FrameId> open);
  bool expand(Frame frame, std::vector<FrameId>& open);

  const Grammar* grammar_;
  std::vector<Frame> frames_;
  std::vector<int> seen_;  // by frame: the last round that reached it
  int round_ = 0;
  std::unordered_map<Frame, FrameId, FrameHash> frame_ids_;
  std::map<std::vector<FrameId>, State> state_ids_;
  std::vector<const std::vector<FrameId>*> threads_;  // by state: the tops of its stacks, ascending
  std::vector<std::array<State, kInterrupt + 1>> moves_;
  size_t thread_count_ = 0;
};

}  // namespace miser::text::grammar
