#include "engine/text/jinja/template.h"

#include <gtest/gtest.h>

#include <thread>

#include "engine/text/jinja/value.h"

namespace miser::text::jinja {
namespace {

// The request gives `u` (text), `n` (a number), `d` (a dict) and `many` (a list of `count` texts).
Result<MarkedText> render(std::string_view source, const Allowance& allowance = {}, int count = 0) {
  MISER_ASSIGN(const Template parsed, Template::parse(source));
  const auto provide = [count](Dict& variables) {
    const auto typed = [](std::string_view text) { return Value(Str(text, Origin::request)).from(Origin::request); };
    variables.set(Str("u"), typed(" é,b\n"));
    variables.set(Str("n"), Value(7).from(Origin::request));
    const auto dict = std::make_shared<Dict>();
    dict->set(typed("k"), typed("v"));
    variables.set(Str("d"), Value(dict).from(Origin::request));
    ListBuilder many;
    for (int i = 0; i < count; ++i) many.add(typed("a message of ordinary length, with an é in it"));
    variables.set(Str("many"), many.list());
  };
  return parsed.render(provide, allowance);
}

// The output with the request's bytes in «», or the error.
std::string shown(std::string_view source, const Allowance& allowance = {}) {
  const Result<MarkedText> result = render(source, allowance);
  if (!result.ok()) return result.error().message;
  std::string out;
  size_t done = 0;
  const auto add_typed = [&](size_t end) {
    out += end > done ? "«" + result->text.substr(done, end - done) + "»" : "";
  };
  for (const auto& [begin, end] : result->from_template) {
    EXPECT_TRUE(begin < end && (begin > done || out.empty()));
    add_typed(begin);
    out += result->text.substr(begin, end - begin);
    done = end;
  }
  add_typed(result->text.size());
  return out;
}

std::string times(int count, std::string_view text) {
  std::string out;
  for (int i = 0; i < count; ++i) out += text;
  return out;
}

void expect_limit(const std::string& source, std::string_view unit, const Allowance& allowance = {}) {
  const std::string message = shown(source, allowance);
  EXPECT_TRUE(message.find("over the limit of") != std::string::npos && message.find(unit) != std::string::npos)
      << source.substr(0, 200) << " gave " << message.substr(0, 200);
}

// Assigns `step` to c.x again and again.
std::string growing(std::string_view start, std::string_view step, int count) {
  return fmt::format("{{% set c = namespace(x={}) %}}{{% for i in range({}) %}}{{% set c.x = {} %}}{{% endfor %}}",
                     start, count, step);
}

TEST(JinjaOrigins, FollowEachByteThroughAnExpression) {
  const std::pair<std::string, std::string> cases[] = {
      {"'<' + u|trim + '>' ~ n ~ 1", "<«é,b»>«7»1"},
      {"('<' + u + '>')[:3]", "<« é»"},
      {"('<' + u|trim)[::-1]", "«b,é»<"},
      {"('<' + u + '>').split(',')|join('|')", "<« é»|«b\n»>"},
      {"(' <' + u).strip()", "<« é,b»"},
      {"(u|trim).replace(',', '<>')", "«é»<>«b»"},
      {"'<x>'|replace('x', d.k)", "<«v»>"},
      {"d.k.join(['<', '>'])", "<«v»>"},
      {"('a' + u|trim)|upper", "A«É,B»"},
      {"d|tojson", R"(«{"k": "v"}»)"},
      {"{'a': u}|tojson(ensure_ascii=true)", R"({"a": «" \u00e9,b\n"»})"},
      {"[u, 'a', d]", R"([«' é,b\n'», 'a', «{'k': 'v'}»])"},
      {"d|first ~ d|dictsort|first|last", "«kv»"},
      {"'<%s|%d|%s>' % (d.k, n, 'a')", "<«v»|«7»|a>"},
      {"'<{:>2}{}>'.format(d.k, n + 1)", "< «v8»>"},
      {"(d.k ~ '{}').format('a')", "«v»a"},
      {"(n ~ '')|int ~ '3'|int", "«7»3"},
      {"(u + 'a')|indent(1)", "« é,b\n» a"},
      {"(d.k + '<')|e * 2", "«v»&lt;«v»&lt;"},
      {"strftime_now(d.k ~ '%%')", "«v»%"},
  };
  for (const auto& [expression, expected] : cases) EXPECT_EQ(shown("{{ " + expression + " }}"), expected) << expression;
}

TEST(JinjaOrigins, SurviveMacrosAndBlocks) {
  EXPECT_EQ(shown("{% macro m(a) %}<{{ a }}>{% endmacro %}{% set b | upper %}{{ m(d.k) }}x{% endset %}{{ b }}"),
            "<«V»>X");
}

TEST(JinjaErrors, NameTheCauseAndTheLine) {
  EXPECT_EQ(shown("a\n{{ u\n | shout }}"), "line 3: unknown filter 'shout'");
  EXPECT_EQ(shown("\r\n{{ u is loud }}"), "line 2: unknown test 'loud'");
  EXPECT_EQ(shown("{% if u %}\n{{ u|shout }}{% endif %}"), "line 2: unknown filter 'shout'");
  EXPECT_EQ(shown("{# a\nb #}\n{% import 'x' as y %}"), "line 3: unknown tag 'import'");
  EXPECT_EQ(shown("\n{% for a in u %}\n"), "line 2: this block is never closed by 'endfor'");
  EXPECT_EQ(shown("{{ 'a\nb' }}{{ 1 + }}"), "line 2: expected an expression, not '}}'");
  EXPECT_EQ(shown("\n\n{{ nobody.name }}"), "line 3: 'nobody' is undefined");
  EXPECT_EQ(shown("{{ d.z + 1 }}"), "line 1: dict has no attribute 'z'");
  EXPECT_EQ(shown("{% macro m() %}\n{{ u + none }}{% endmacro %}\n{{ m() }}"), "line 2: cannot add str and none");
  EXPECT_EQ(shown("a\n\xff"), "line 2: the text is not UTF-8");
}

TEST(JinjaErrors, EveryPrefixOfATemplateParsesOrFailsWithALine) {
  const std::string source =
      R"({%- macro m(a, b='\u00e9\n') -%}{{ a[1:-1].x|d(0x1f, *b) is not in {1.5e3: (a,)} }}{% endmacro +%}{# c -#})"
      "{% raw %}é{% endraw %}{% for a, b in c if a recursive %}{% set x.y %}{% endset %}{% else %}{% endfor %}";
  ASSERT_TRUE(Template::parse(source).ok());
  for (size_t size = 0; size < source.size(); ++size) {
    const Result<Template> parsed = Template::parse(source.substr(0, size));
    EXPECT_TRUE(parsed.ok() || parsed.error().message.starts_with("line 1: ")) << size;
  }
}

TEST(JinjaErrors, AMacroOrALoopMayOutliveItsBlock) {
  const std::string start =
      "{% set c = namespace() %}{% for i in [1, 2] if i recursive %}{% macro m() %}{% endmacro %}";
  const std::string escaped = start + "{% set c.m, c.l = m, loop %}{% break %}{% endfor %}";
  EXPECT_EQ(shown(escaped + "{{ c.m() }}"),
            "line 1: the macro 'm' is called after the block that defines it has ended");
  EXPECT_EQ(shown(escaped + "{{ c.l.index }}{{ c.l.nextitem }}"), "1");
  EXPECT_EQ(shown(escaped + "{{ c.l([]) }}"), "line 1: only a running loop that is marked 'recursive' can be called");
}

TEST(JinjaLimits, BoundTheSource) {
  expect_limit(std::string(kMaxSourceBytes + 1, 'a'), "bytes");
  for (const char* opener : {"(", "[", "-", "not ", "f(", "1 if 1 else "}) {
    expect_limit("{{ " + times(5000, opener) + "1 }}", "nesting");
  }
  expect_limit(times(5000, "{% if 1 %}"), "nesting");
  expect_limit("{% set " + times(5000, "(") + " %}", "nesting");
  for (const char* link : {" + 1", "|trim", ".a", " or 1", " if 1"})
    expect_limit("{{ u" + times(5000, link) + " }}", "chain");
  EXPECT_EQ(shown("{{ 0" + times(400, " + 1") + " }}"), "400");
  EXPECT_EQ(shown("{% if 0 %}" + times(5000, "{% elif 0 %}") + "{% else %}a{% endif %}"), "a");
}

TEST(JinjaLimits, BoundRecursion) {
  expect_limit("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recursion");
  expect_limit("{% macro m(a=m()) %}{% endmacro %}{{ m() }}", "recursion");
  expect_limit("{% for a in [1] recursive %}{{ loop([1]) }}{% endfor %}", "recursion");
  expect_limit("{% set c = namespace() %}{% set c.c = c %}{{ c }}", "recursion");
  for (const char* step : {"[c.x]", "{'a': c.x}", "[1] + [c.x]", "[c.x].count"}) {
    expect_limit(growing("1", step, 5000), "levels of lists");
  }
  EXPECT_EQ(shown(growing("1", "namespace(a=c.x)", 100'000) + "freed"), "freed");
  EXPECT_EQ(shown("{% macro m(k) %}{% if k %}{{ m(k - 1) }}{% else %}a{% endif %}{% endmacro %}{{ m(300) }}"), "a");
}

TEST(JinjaLimits, BoundSteps) {
  const Allowance few{.steps = 200'000};
  expect_limit("{% set r = range(9999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "steps", few);
  expect_limit("{% macro m(k) %}{{ m(k - 1) ~ m(k - 1) if k }}{% endmacro %}{{ m(60) }}", "steps", few);
  for (const char* use : {"c.x", "c.x|tojson", "c.x == c.x", "{c.x: 1}"}) {
    expect_limit(growing("1", "(c.x, c.x)", 60) + "{{ " + use + " }}", "steps", few);
  }
  for (const char* work : {"'b' in s", "s|length", "s.rfind('éb')", "s.strip('é')", "s == s", "s|int", "s[-40000]"}) {
    expect_limit("{% set s = 'é' * 50000 %}" + growing("1", work, 1000), "steps", few);
  }
}

TEST(JinjaLimits, BoundSizes) {
  expect_limit("{{ range(10 ** 30) }}", "range");
  expect_limit("{{ 9 ** (9 ** 9) }}", "integer");
  expect_limit("{{ dict(*range(5000)) }}", "arguments");
  expect_limit("{{ '%.99999999f' % 1 }}", "precision");
  for (const char* huge :
       {"'a' * 10 ** 12", "'%999999999999s' % 1", "u|center(10 ** 10)", "d|tojson(indent=10 ** 9)"}) {
    expect_limit(std::string("{{ ") + huge + " }}", "bytes in a string");
  }
  expect_limit("{% set s = 'a' * 10 ** 6 %}{% for i in range(99) %}{{ s }}{% endfor %}", "bytes in a string");
}

TEST(JinjaLimits, BoundMemoryHeldButNotMemoryFreed) {
  const Allowance small{.memory_bytes = 1 << 20};
  expect_limit(growing("u", "c.x + c.x", 60), "memory", small);
  expect_limit(growing("[1]", "c.x + c.x", 60), "memory", small);
  expect_limit(growing("[]", "c.x + ['a' * 10000]", 1000), "memory", small);
  expect_limit("{{ ([1] * 10 ** 12)|length }}", "memory", small);
  expect_limit("{{ ('a' * 100000)|list|length }}", "memory", small);
  EXPECT_EQ(shown(growing("1", "'a' * 10000", 1000) + "ok", small), "ok");
}

// Copying costs steps, so a quadratic rendering would need thousands of steps a message.
TEST(JinjaLimits, AccumulatingAndSlicingAreLinear) {
  constexpr int kMessages = 10'000;
  const Result<MarkedText> result = render(
      "{% set c = namespace(text='', list=[]) %}{% for m in many %}{% set c.text = c.text + '<' + m ~ '>' %}"
      "{% set c.list = c.list + [m] %}{{ many[loop.index:]|length > 0 and c.text.endswith('>') and '' }}{% endfor %}"
      "{{ c.text }}{{ c.list|length }}",
      {.steps = 100 * kMessages}, kMessages);
  ASSERT_TRUE(result.ok()) << result.error().message;
  EXPECT_TRUE(result->text.ends_with("é in it>10000"));
  EXPECT_EQ(result->from_template.size(), kMessages + 1);
}

TEST(JinjaTemplate, RendersOnManyThreadsWithoutChangingItsConstants) {
  const Result<Template> parsed = Template::parse("{% for i in range(500) %}{{ 'a' + i|string }}{% endfor %}");
  ASSERT_TRUE(parsed.ok());
  std::string expected;
  for (int i = 0; i < 500; ++i) expected += fmt::format("a{}", i);
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] { EXPECT_EQ(parsed->render([](Dict&) {})->text, expected); });
  }
}

}  // namespace
}  // namespace miser::text::jinja
