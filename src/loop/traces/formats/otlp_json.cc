// OTLP's JSON, and the spellings that protobuf's own JSON printer gives it: ids in base64, enums by name, snake_case.
#include "core/base/words.h"
#include "loop/traces/formats/json_records.h"
#include "loop/traces/formats/otlp.h"

namespace miser::traces {
namespace {

Value json_scalar(Element any_value) {
  Value value;
  for_each_member(any_value, [&](std::string_view key, Element member) {
    if (key.starts_with("string")) {
      value = text_of(member);
    } else if (bool flag = false; member.get(flag) == simdjson::SUCCESS) {
      value = flag;
    } else if (double number = 0; member.get(number) == simdjson::SUCCESS) {
      value = number;
    } else if (key.starts_with("int") || key.starts_with("double")) {
      if (const auto spelled = base::parse_number<double>(text_of(member))) value = *spelled;
    }
  });
  return value;
}

void append_json_value(Element any_value, int depth, std::string& json) {
  const Element list = member_of(any_value, {"arrayValue", "array_value"});
  const Element map = member_of(any_value, {"kvlistValue", "kvlist_value"});
  if (depth >= kMaxValueDepth || !(list.is_object() || map.is_object())) {
    return append_scalar(json_scalar(any_value), json);
  }
  const bool is_list = list.is_object();
  json += is_list ? '[' : '{';
  for_each_item((is_list ? list : map)["values"], [&](Element item) {
    is_list ? begin_item(json) : begin_member(text_of(item["key"]), json);
    append_json_value(is_list ? item : item["value"], depth + 1, json);
  });
  json += is_list ? ']' : '}';
}

Value attribute_value(Element attribute, SpanBuilder& builder) {
  const Element any_value = attribute["value"];
  if (Value scalar = json_scalar(any_value); scalar.index() != 0) return scalar;
  std::string json;
  append_json_value(any_value, 0, json);
  return json == "null" ? Value() : builder.keep(std::move(json));
}

bool is_positive(Element count) {
  int64_t number = 0;
  return count.get(number) == simdjson::SUCCESS && number > 0;
}

}  // namespace

std::string_view otlp_service(Element resource) {
  std::string_view service;
  for_each_item(resource["attributes"], [&](Element attribute) {
    if (text_of(attribute["key"]) != kServiceKey) return;
    service = text_of(member_of(attribute["value"], {"stringValue", "string_value"}));
  });
  return service;
}

void read_otlp_span(Element span, std::string_view service, Reading& reading) {
  SpanBuilder& builder = reading.builder;
  for_each_item(span["attributes"], [&](Element attribute) {
    builder.attribute(text_of(attribute["key"]), [&] { return attribute_value(attribute, builder); });
  });
  for_each_item(span["events"], [&](Element event) {
    const std::string_view name = text_of(event["name"]);
    builder.event(name, time_of(member_of(event, {"timeUnixNano", "time_unix_nano"}), 1));
    for_each_item(event["attributes"], [&](Element attribute) {
      builder.event_attribute(name, text_of(attribute["key"]), [&] { return attribute_value(attribute, builder); });
    });
  });
  int64_t kind = 0, code = 0;
  const Element status = span["status"]["code"];
  reading.finish_span(
      kOtlpFormat,
      {.trace_id = text_of(member_of(span, {"traceId", "trace_id"})),
       .id = text_of(member_of(span, {"spanId", "span_id"})),
       .parent_id = text_of(member_of(span, {"parentSpanId", "parent_span_id"})),
       .name = text_of(span["name"]),
       .service = service,
       .start_ns = time_of(member_of(span, {"startTimeUnixNano", "start_time_unix_nano"}), 1),
       .end_ns = time_of(member_of(span, {"endTimeUnixNano", "end_time_unix_nano"}), 1),
       .role = span["kind"].get(kind) == simdjson::SUCCESS ? role_of_kind(kind) : role_named(text_of(span["kind"])),
       .failed = status.get(code) == simdjson::SUCCESS ? code == kOtlpError : text_of(status) == "STATUS_CODE_ERROR",
       .lost_attributes = is_positive(member_of(span, {"droppedAttributesCount", "dropped_attributes_count"})),
       .lost_events = is_positive(member_of(span, {"droppedEventsCount", "dropped_events_count"}))});
}

// What ReadableSpan.to_json() of OpenTelemetry's Python SDK prints.
bool read_console_span(Element record, Reading& reading) {
  const Element context = record["context"];
  if (!context["span_id"].is_string() || !record["start_time"].is_string()) return false;
  SpanBuilder& builder = reading.builder;
  for_each_member(record["attributes"], [&](std::string_view key, Element value) {
    builder.attribute(key, [&] { return value_of(value, builder); });
  });
  for_each_item(record["events"], [&](Element event) {
    const std::string_view name = text_of(event["name"]);
    builder.event(name, time_of(event["timestamp"], 1));
    for_each_member(event["attributes"], [&](std::string_view key, Element value) {
      builder.event_attribute(name, key, [&] { return value_of(value, builder); });
    });
  });
  reading.finish_span("OpenTelemetry console", {.trace_id = text_of(context["trace_id"]),
                                                .id = text_of(context["span_id"]),
                                                .parent_id = text_of(record["parent_id"]),
                                                .name = text_of(record["name"]),
                                                .service = text_of(record["resource"]["attributes"][kServiceKey]),
                                                .start_ns = time_of(record["start_time"], 1),
                                                .end_ns = time_of(record["end_time"], 1),
                                                .role = role_named(text_of(record["kind"])),
                                                .failed = text_of(record["status"]["status_code"]) == "ERROR"});
  return true;
}

}  // namespace miser::traces
