#pragma once

#include <optional>
#include <string>
#include <vector>

#include "serving/wire/reply_writer.h"

namespace miser::wire {

// For the APIs whose reply is a list of parts, each opened, added to and closed by named events.
class PartsReply : public ReplyWriter {
 public:
  std::string begin(const api::Accepted& accepted) final;
  std::string add(const api::Delta& delta) final;
  std::string finish(const api::Finished& finished, base::TimePoint now) final;
  std::string fail_stream(const Error& error) final;
  std::string keep_alive() final;

 protected:
  struct Part {
    enum class Kind { reasoning, text, call, refusal };

    Kind kind = Kind::text;
    std::string id;  // of a call, as is the name
    std::string name;
    std::string text;  // a call's arguments
    std::vector<api::ScoredToken> scores;
    bool is_broken = false;  // a call that must not be run, as its arguments are not whole
    // Of an output item of a Responses upstream.
    bool is_summary = false;
    std::string phase;
    std::string encrypted;
  };

  explicit PartsReply(bool stream) : stream_(stream) {}

  // All but the last are called only for a stream. The part in question is the last of parts().
  virtual void started(const api::Accepted& accepted) = 0;
  virtual void opened(const Part& part) = 0;
  virtual void grew(const Part& part, const std::string& piece, std::span<const api::ScoredToken> scores) = 0;
  virtual void closed(const Part& part) = 0;
  virtual void idled() = 0;  // these two may come before started()
  virtual void failed(const Error& error) = 0;
  virtual Json ended(const api::Finished& finished, base::TimePoint now) = 0;  // the whole reply

  virtual bool has_whole_arguments(const Part& call);
  virtual bool follows_items() const { return false; }  // each output item of a Responses upstream is a part

  void emit(const Json& event);  // whose "type" names it
  // Arguments that were cut off are no object, and the reply's ending says why.
  static Json arguments_object(const Part& call);
  static int cache_writes(const api::Finished& finished);  // tokens of the prompt, as an upstream states them
  bool is_stream() const { return stream_; }
  bool is_cut() const { return finish_ == api::FinishReason::length || finish_ == api::FinishReason::filtered; }
  bool is_incomplete() const;  // it was cut, or has a broken call
  const std::vector<Part>& parts() const { return parts_; }
  std::optional<api::FinishReason> finish_reason() const { return finish_; }
  const std::string& stop_string() const { return stop_; }
  const std::string& native_finish_reason() const { return native_finish_; }

 private:
  bool must_wait();
  const Json& item_notes(const api::Delta& delta) const;
  void take_item_note(const Json& note);
  void add_words(const api::Delta& delta);
  void add_call(const api::CallDelta& call);
  void open(Part part);
  void close();
  void append(Part::Kind kind, const std::string& piece, std::span<const api::ScoredToken> scores = {});

  bool stream_;
  std::vector<Part> parts_;
  std::optional<int> open_call_;            // the index of the last part, if that is a call
  std::optional<api::Delta> waiting_;       // until the end: what came while that call was unfinished
  std::vector<api::ScoredToken> unplaced_;  // of tokens whose text has not come yet
  std::optional<api::FinishReason> finish_;
  std::string stop_;
  std::string native_finish_;
  size_t reasoning_bytes_ = 0;  // that are in parts; likewise the next
  size_t text_bytes_ = 0;
  std::string out_;
};

}  // namespace miser::wire
