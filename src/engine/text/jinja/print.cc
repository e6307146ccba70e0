#include "engine/text/jinja/print.h"

#include <algorithm>
#include <cmath>

#include "engine/text/jinja/failure.h"
#include "engine/text/jinja/strings.h"
#include "engine/text/jinja/unicode.h"

namespace miser::text::jinja {
namespace {

std::string real_text(double number) {
  if (std::isnan(number)) return "nan";
  const std::string text = fmt::format("{}", number);  // the shortest digits, with exponents where Python has them
  return text.find_first_of(".ei") == std::string::npos ? text + ".0" : text;
}

std::string python_escape(char32_t code) {
  if (code == '\n') return "\\n";
  if (code == '\r') return "\\r";
  if (code == '\t') return "\\t";
  if (code == '\\' || code == '\'') return {'\\', static_cast<char>(code)};
  if (is_printable(code)) return "";
  const auto number = static_cast<uint32_t>(code);
  if (number < 0x100) return fmt::format("\\x{:02x}", number);
  return number < 0x10000 ? fmt::format("\\u{:04x}", number) : fmt::format("\\U{:08x}", number);
}

void write_repr(const Value& value, StrBuilder& out);

void write_str(const Str& text, Origin origin, StrBuilder& out) {
  const bool doubled = find(text.view(), "'") != Str::npos && find(text.view(), "\"") == Str::npos;
  const std::string_view quote = doubled ? "\"" : "'";
  out.add(quote, origin).add(escape(text, doubled ? "\\" : "\\'", true, python_escape)).add(quote, origin);
}

void write_list(const List& items, Origin origin, StrBuilder& out) {
  const bool tuple = items.flavor() == List::Flavor::tuple;
  out.add(tuple ? "(" : "[", origin);
  for (size_t i = 0; i < items.size(); ++i) {
    if (i > 0) out.add(", ", origin);
    write_repr(items[i], out);
  }
  if (tuple && items.size() == 1) out.add(",", origin);
  out.add(tuple ? ")" : "]", origin);
}

void write_dict(const Dict& dict, Origin origin, StrBuilder& out) {
  out.add("{", origin);
  for (const Dict::Entry& entry : dict.entries()) {
    if (&entry != dict.entries().data()) out.add(", ", origin);
    write_repr(entry.key, out);
    out.add(": ", origin);
    write_repr(entry.value, out);
  }
  out.add("}", origin);
}

std::string scalar_text(const Value& value) {
  if (const Integer* number = value.integer()) return fmt::format("{}", *number);
  if (const double* number = value.real()) return real_text(*number);
  if (const bool* flag = value.boolean()) return *flag ? "True" : "False";
  if (const Function* function = value.function()) return fmt::format("<function {}>", function->name);
  if (value.undefined() != nullptr) return "Undefined";
  return value.is_none() ? "None" : fmt::format("<{}>", value.type_name());
}

void write_repr(const Value& value, StrBuilder& out) {
  const StackLevel level;  // a namespace may hold itself
  if (const Str* text = value.str()) {
    if (text->is_markup()) out.add("Markup(", Origin::model);
    write_str(*text, value.origin(), out);
    if (text->is_markup()) out.add(")", Origin::model);
  } else if (const List* items = value.list()) {
    write_list(*items, value.origin(), out);
  } else if (const Dict* dict = value.dict()) {
    write_dict(*dict, value.origin(), out);
  } else if (const Namespace* space = value.space()) {
    out.add("<Namespace ", Origin::model);
    write_dict(space->attributes, Origin::model, out);
    out.add(">", Origin::model);
  } else {
    out.add(scalar_text(value), value.origin());
  }
}

}  // namespace

Str to_str(const Value& value) {
  if (const Str* text = value.str()) return *text;
  return value.undefined() != nullptr ? Str() : to_repr(value);
}

Str to_repr(const Value& value) {
  StrBuilder out;
  write_repr(value, out);
  return out.str();
}

std::string quoted(const Str& text) {
  constexpr int64_t kLongest = 60;
  const Str start = text.bytes(0, clamped_offset(text, kLongest));
  StrBuilder out;
  write_str(start, Origin::model, out);
  return std::string(out.str().view()) + (start.size() < text.size() ? "..." : "");
}

Str escape(const Str& text, std::string_view special, bool beyond_ascii, std::string (*spell)(char32_t code)) {
  const std::string_view bytes = text.view();
  spend_bytes(4 * bytes.size());
  StrBuilder out;
  size_t done = 0;
  for (size_t at = 0; at < bytes.size();) {
    const auto byte = static_cast<unsigned char>(bytes[at]);
    if (byte >= 0x7f ? !beyond_ascii : byte >= 0x20 && std::count(special.begin(), special.end(), bytes[at]) == 0) {
      ++at;
      continue;
    }
    const Character next = character_at(bytes, at);
    if (const std::string spelt = spell(next.code); !spelt.empty()) {
      out.add(text.bytes(done, at)).add(spelt, text.origin(at));
      done = at + next.bytes;
    }
    at += next.bytes;
  }
  return done == 0 ? text : out.add(text.bytes(done)).str();
}

}  // namespace miser::text::jinja
