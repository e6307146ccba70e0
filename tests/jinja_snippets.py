"""Small templates, each on one feature of the language. jinja2 supplies the expected text."""

VARIABLES = {
    "s": "  héllo wörld \u00a0",
    "hi": "नमस्ते 🙂 दुनिया",
    "odd": "a'b\"c\\d\n\t\x00\x1f\x7f\u00a0\u200b\u2028é🙂<&>",
    "nums": [3, 1, 2],
    "words": ["b", "A", "c", "a"],
    "d": {"b": 1, "a": [1, 2.5, None, True], "C": {"x": "y"}, "e": {}, "f": []},
    "wide": {f"k{i}": i for i in range(20)},
    "schema": {"type": "array", "items": {"type": "string"}, "update": 1},
    "people": [{"name": "Bo", "age": 30, "tags": ["x"]}, {"name": "al", "age": 25}, {"name": "Cy", "age": 30}],
    "tree": [{"v": 1, "kids": [{"v": 2, "kids": [{"v": 3}]}, {"v": 4}]}, {"v": 5}],
    "reals": [0.0, -0.0, 1.0, 0.1, 1e-4, 1e-5, 1e15, 1e16, 1.5e300, 123456789.125, 5e-324],
    "big": [2**63 - 1, -(2**63), 2**64 - 1],
    "nil": None,
}

# Each line is printed with {{ }}.
EXPRESSIONS = r"""
1, 2.0, 1e3, 1_000, 0x1F, 0o17, 0b11, 1.5e-7, true, False, none, None
'a' "b" 'c', 'it\'s', "\x41\u00e9\U0001F642\101\n\q\\"
[], [1,], (), (1,), (1, 2), {}, {'a': {'b': 1}}, {1: 'a', 1.0: 'b', true: 'c', none: 0, (1, 2): 3}
reals, big, big[2] + 1, d, [odd], ["it's"], [missing]
1 + 2 * 3 - 4 / 8, 7 // 2, -7 // 2, 7 % -3, -7.5 // 2, -7.5 % 2, 2 ** 10, 2 ** -1, 2 ** 3 ** 2, -2 ** 2, true + 1, +3
'ab' * 3, 2 * [1], 'a' * -1, [1] + [2], (1,) + (2,), 1 ~ 2 ~ none ~ missing ~ [1], 2 * 3 ~ 4
1 < 2 < 3, 3 > 2 > 2, 1 == 1.0, 1 == true, 'a' < 'b', [1, 2] < [1, 3], [1] == (1,), d == d, {'a': 1} != {'a': 2}
missing == missing, missing == none, missing != '', nil == none
'ö' in s, 1 in nums, 'b' in d, 'z' not in d, 1 in missing, missing in d, '' in '', 'k19' in wide, not 1 in nums
0 or 'x', 1 and [], '' and 1, none or none, not missing, not [], 1 or raise_exception('no')
'a' if 0 else 'b' if 1 else 'c', ['a' if 0], ('a' if 0) is defined
nums[0], nums[-1], nums[3], nums.1, d.a.1, d['C'].x, d.nope, nil.x, nil[0], [[1, 2]].0.1, wide.k0, wide['k15']
schema.items is callable, schema['items'], d['items'] is defined, schema.update is defined, schema['update']
hi[0], hi[7], hi[-1], hi[99], hi[2:8], hi[:-3], hi[::-1], hi[1::3], hi[-99:99], hi[5:2], hi|length, 'abc'[-3]
nums[1:], nums[:-1], nums[::-1], nums[5:], nums[-9:9], nums[2:0:-1], nums[none:2], (1, 2, 3)[1:], nums[::2]
range(3)|list, range(1, 7, 2)|list, range(3, -1, -1)|list, range(5, 1)|list, range(0, 1, -3)|list, range(4)[-1]
dict(a=1), dict(d, b=2).b, dict([('a', 1)]), namespace(a=1).a, namespace({'a': 2})['a'], namespace(a=[1])
strftime_now('%Y é %%')|length, strftime_now('%b %-d') is string
s|trim, 'xxaxx'|trim('x'), hi|trim('नया'), missing|trim, nil|trim, s|upper, 'ÀB'|lower, 'straße'|upper
"it's a-b (c) d_e"|title, "it's a-b"|capitalize, "it's a-b 1x".title(), 'ab'|center(5), 'abc'|center(6)
missing|default('x'), nil|default('x'), ''|d('x', true), missing|default, 0|default(boolean=true, default_value=2)
'aaa'|replace('a', 'b', 2), 121|replace(1, 3), 'é🙂'|replace('', '-'), 'abc'.replace('', '-', 2), ''.replace('', 'x')
'a\n\nb\r\nc\n'|indent, 'a\n\nb'|indent(2, true, true), 'a\nb'|indent('> ', first=true), ''|indent(first=true)
'one two three four five'|truncate(12), 'one two three four five'|truncate(9, true, '~', 0), 'a b_c, d'|wordcount
odd|e, odd|e|e|string, odd|safe|forceescape, '<' + '>'|safe, '<'|safe + '>', '<' ~ '>'|safe, ('a'|safe) is escaped
'42'|int, ' -7 '|int, '3.9'|int, 'x'|int, 'x'|int(5), 3.9|int, nil|int, 'ff'|int(base=16), true|int, '0x1f'|int(0, 16)
'1.5'|float, 2|float, 'x'|float, '1e3'|float, (-3)|abs, (-2.5)|abs, 'inf'|float, 'nan'|float|tojson
2.5|round, 3.5|round, 2.675|round(2), 2.1|round(0, 'ceil'), 2.59|round(1, 'floor'), 7|round, 1250|round(-2)
d|tojson, odd|tojson, odd|tojson(ensure_ascii=true), reals|tojson, big|tojson, (1, 2)|tojson, nil|tojson
d|tojson(indent=2), d|tojson(indent=0), d|tojson(indent='\t', sort_keys=true), d|tojson(separators=(',', ':'))
{1: 2, none: 3, false: 4, 2.5: 5}|tojson, nums|tojson(2)
nums|first, nums|last, hi|first, hi|last, d|first, []|first, missing|length, d|count, 'é🙂'|list, d|list, missing|list
nums|join, nums|join(', '), people|join('/', attribute='name'), 'abc'|join('-'), d|join(','), [none, missing]|join('.')
nums|sort, words|sort, words|sort(true), words|sort(case_sensitive=true), people|sort(attribute='age,name')
d|dictsort, d|dictsort(true), {'a': 2, 'b': 1}|dictsort(by='value'), wide|dictsort(reverse=true), d|items|list
nums|reverse|list, hi|reverse, words|unique|list, people|unique(attribute='age')|list|length, missing|items|list
nums|min, nums|max, words|max, people|min(attribute='age'), []|max, nums|sum, people|sum('age', 1)
[[1], [2]]|sum(start=[])
people|map(attribute='name')|list, people|map(attribute='tags', default=[])|list, words|map('upper')|join
words|map('replace', 'a', 'z')|list, [[1, 2]]|map(attribute='1')|list, nil|map('upper')|list
nums|select('odd')|list, nums|reject('gt', 1)|list, [0, 1, '']|select|list, nums|select('in', [1, 2])|first
people|selectattr('age', '==', 30)|map(attribute='name')|list, people|rejectattr('tags')|list, nil|select|list
people|selectattr('tags', 'defined')|list|length, 'y' if []|select else 'n', ([]|select) is sequence
range(5)|batch(2)|list, range(5)|batch(2, 0)|list, d|attr('b'), (d|attr('get'))('b')
missing is iterable, missing is sequence, missing is mapping, nil is iterable, d is sequence, s is iterable
true is number, true is integer, 1 is true, 0 is false, 1.0 is float, true is boolean, nil is none, s is not string
4 is divisibleby 2, 4 is divisibleby(3), 3 is odd, 3 is even, 1 is in nums, 1 is eq 1, 2 is lessthan 1
0 is sameas false
'ab' is lower, 'aB' is upper, '1' is lower, range is callable, 'trim' is filter, 'x' is test, not nil is defined and 1
s.strip(), s.lstrip(), s.rstrip(), '\n\na\n'.strip('\n'), 'aéa'.strip('aè'), '\x1c\u3000a\u200b'.strip()
s.split(), ' a  b c '.split(none, 1), ' a b  c '.rsplit(none, 1), 'a,b,,c'.split(','), ''.split(','), ''.split()
'a::b::c'.split('::', maxsplit=1), 'a::b::c'.rsplit('::', 1), 'aaa'.rsplit('aa'), hi.split('🙂')
'a\r\nb\n\nc\u2028d\n'.splitlines(), 'a\r\nb'.splitlines(true), 'a=b=c'.partition('='), 'ab'.rpartition('=')
hi.startswith('नम'), hi.endswith(('x', 'या')), hi.startswith('🙂', 7), 'ab'.removeprefix('a'), 'ab'.removesuffix('a')
hi.find('🙂'), hi.rfind(' '), hi.find('z'), hi.index(' ', 7), 'aaaa'.count('aa'), 'é'.count(''), 'abab'.find('b', 0, 1)
'12'.isdigit(), ''.isdigit(), 'é'.isalpha(), 'a1'.isalnum(), ' \n'.isspace(), 'A1'.isupper(), 'a'.islower()
'é'.ljust(3, '.'), 'é'.rjust(3), 'ab'.center(5, '*'), '-5'.zfill(4), ', '.join(words), 'aB'.upper(), 'aB'.lower()
d.get('b'), d.get('z'), d.get('z', 1), d.keys()|list, d.values()|list, d.items()|list, d.copy() == d, 'b' in d.keys()
nums.index(2), words.count('a'), nums.copy(), nums.append is defined
'%s and %r, %d%%' % ('é', 'é', 3.9), '%5s|%-5s|%.2s' % ('é', 'é', hi), '%s' % nums, '%(b)s %(a)s' % d, 'x' % d
'%05d %+d % d %x %#X %o %.3d' % (-42, 1, 1, 255, 255, 8, 5)
'%f %.2f %8.3f %e %g %g' % (1, 2.675, -1.5, 1234.5, 1e-5, 2.0)
'%s-%s'|format(1, 'a'), '%(a)s'|format(a=1)
'{} {} {{}}'.format(1, 'é'), '{1}{0}{x!r}'.format('a', 'b', x='c'), '{0[a][1]} {0.b}'.format(d), '{}'.format(nil)
'{:>4}|{:é<4}|{:^5}|{:4}|{:4}|{:.2}'.format('a', 'b', 'cd', 'e', 1, hi), '{a}{b}'.format(**{'a': 1, 'b': 2})
'{:03d} {:+.1f} {:,} {:#x} {:.0%} {:5} {:.3} {:,.2f} {:b}'.format(-5, 2.25, 1234567, 255, 0.5, 1.0, 2.0, 1234.5, 5)
""".strip().splitlines()

STATEMENTS = [
    # White space
    "a\n  {% if 1 %}\n  b\n  {% endif %}\nc\n",
    "a \n {%- if 1 -%} \n b \n {%- endif -%} \n c\n\n",
    "  {%+ if 1 +%}\nb{% endif %}  {% if 1 %}c{% endif %}",
    "  {{ 1 }}\n  {{- 2 -}}  \n 3 {{+ 4 }}",
    "\t{# note #}\na {#- note -#} b {# x +#}\nc{##}{#-#} d",
    "a\r\n  {% if 1 %}\r\nb\rc{{ 'x\r\ny' }}\r\n{% endif %}\r\n",
    "{% if 1 %}\n  {% if 1 %}a{% endif %}\u00a0\n\u3000{% endif %}\u2003{{- 1 }}",
    "{ a } {x} }} %} #} {",
    "{% raw %}\n{{ a }} {% if %}\n  {% endraw %}\nb {%- raw -%}  c  {%- endraw -%} d",
    "{{ '}}' }}{{ {'a': {'b': '%}'}}}}{{ 1 -}} {{ 2 - 1}}",
    "",
    # Conditions and loops
    "{% for n in range(4) %}{% if n == 0 %}a{% elif n == 1 %}b{% elif n == 2 %}c{% else %}d{% endif %}{% endfor %}",
    "{% for n in nums %}{{ loop.index, loop.index0, loop.revindex, loop.revindex0 }}{% endfor %}",
    "{% for n in nums %}{{ loop.first, loop.last, loop|length }}{% endfor %}",
    "{% for n in nums %}{{ loop.length, loop.previtem, loop.nextitem, loop.depth, loop.cycle('a', 'b') }}{% endfor %}",
    "{% for p in people|sort(attribute='age') %}{{ loop.changed(p.age) }}{{ loop['index'] }}{% endfor %}",
    "{% for n in range(9) if n is odd %}{{ n, loop.index, loop.last, loop.length, loop.nextitem }}{% endfor %}",
    "{% set c = namespace(stop=false) %}{% for n in nums if not c.stop %}{{ n }}{% set c.stop = n == 1 %}{% endfor %}",
    "{% for n in [] %}a{% else %}b{% endfor %}{% for n in missing %}a{% else %}c{% endfor %}",
    "{% for n in nums if n > 5 %}a{% else %}b{% endfor %}{% for n in nums %}{% break %}{% else %}c{% endfor %}",
    "{% for k, v in d.items() %}{{ k }}={{ v }};{% endfor %}{% for k in d %}{{ k }}{% endfor %}",
    "{% for a, (b, c) in [(1, 'é🙂')] %}{{ c, b, a }}{% endfor %}{% for c in hi %}{{ c }}.{% endfor %}",
    "{% for n in 1, 2: %}{% for m in nums %}{{ loop.index }}{% endfor %}{{ loop.index }}{% endfor %}",
    "{% for n in range(9) %}{% if n == 1 %}{% continue %}{% elif n == 3 %}{% break %}{% endif %}{{ n }}{% endfor %}",
    "{% for t in tree recursive %}{{ t.v }}@{{ loop.depth0 }}({{ loop(t.kids) }}){% endfor %}",
    "{% set comma = joiner() %}{% for n in nums %}{{ comma() }}{{ n }}{% endfor %}",
    # Assignment and scope
    "{% set a = 1 %}{% for n in nums %}{{ a }}{% set a = n %}{{ a }}{% endfor %}{{ a }}{{ n }}",
    "{% if 1 %}{% set a, b = 1, 2 %}{% endif %}{{ a }}{{ b }}{% set s = s|trim %}{{ s }}",
    "{% set c = namespace(t='', l=[]) %}{% for w in words %}{% set c.t = c.t + w %}{% set c.l = c.l + [w] %}"
    "{% endfor %}{{ c.t }}{{ c.l }}",
    "{% set a = s + 'a' %}{% set b = a + 'b' %}{% set c = a + 'c' %}{{ a, b, c, b + b, s }}",
    "{% set a = nums + [4] %}{% set b = a + [5] %}{% set c = a + [a] %}{{ a, b, c, b + b, nums }}",
    "{% for n in nums %}{{ nums + [n] }}{% endfor %}",
    "{% set a %}x{{ 1 }}{% set b = 2 %}{% endset %}{{ a, b }}{% set c | upper | trim %} y {% endset %}{{ c }}",
    "{% set c = namespace() %}{% set c.a %}x{% endset %}{% set c.b, e = 1, 2 %}{{ c.a, c.b, c.z, e }}",
    "{% filter upper|replace('A', '-') %}ab{% filter trim %} {{ s }}{% endfilter %}{% endfilter %}",
    "{% set a = 1 %}{% with a = 2, b = a %}{{ a, b }}{% endwith %}{{ a, b }}",
    "{% generation %}a{{ s }}{% set x = 1 %}{% endgeneration %}{{ x }}",
    "{% set größe = 1 %}{{ größe }}",
    # Macros
    "{% macro m(a, b=a + 1, c='z') %}{{ a, b, c }}{% endmacro %}{{ m(1) }}{{ m(1, c=3) }}{{ m(b=1) }}{{ m(*nums) }}",
    "{% macro f(n) %}{{ n }}{{ f(n - 1) if n }}{% endmacro %}{{ f(50)|length }}",
    "{% macro m(a) %}{{ a, varargs, kwargs }}{% endmacro %}{{ m(1, 2, 3, x=4) }}{{ m() }}",
    "{% macro m() %}{{ a }}{{ n }}{% set a = 2 %}{% endmacro %}{% set a = 1 %}{% for n in nums %}{{ m() }}{% endfor %}",
    "{% macro a() %}{{ b() }}{% endmacro %}{% macro b() %}b{% endmacro %}{{ a() + '!' }}",
    "{% macro m(n) %}<{{ caller(n) }}>{% endmacro %}{% call(v) m(2) %}{{ v * 2 }}{{ s }}{% endcall %}",
    "{% macro m(c) %}{% set c.n = c.n + 1 %}{% endmacro %}{% set c = namespace(n=0) %}{{ m(c) }}{{ m(c) }}{{ c.n }}",
    "{% if 0 %}{{ 1|nonesuch }}{{ 1 is nonesuch }}{% endif %}{{ 1|nonesuch if 0 else 2 }}",
]

# jinja2 refuses each of these.
MISTAKES = r"""
{{ missing.x }}
{{ missing[0] }}
{{ missing + 'a' }}
{{ missing() }}
{{ missing < 1 }}
{{ missing|tojson }}
{{ missing|int }}
{{ 'a' + 1 }}
{{ 'a' + nil }}
{{ [1] + (2,) }}
{{ 1 < 'a' }}
{{ 1 / 0 }}
{{ 1 % 0 }}
{{ 1 in 'a' }}
{{ 'a' in nil }}
{{ [] in d }}
{{ nil|length }}
{{ nil[1:] }}
{{ nums[::0] }}
{{ nums|select|length }}
{{ d.items()|tojson }}
{{ nums.append(1) }}
{{ d.update({}) }}
{{ d.pop('a') }}
{{ ''.__class__.__name__ }}
{{ ','.join(nums) }}
{{ s.split('') }}
{{ s.index('z') }}
{{ s.nonesuch() }}
{{ '%s %s' % 1 }}
{{ '%s' % (1, 2) }}
{{ '%d' % 'a' }}
{{ '{} {}'.format(1) }}
{{ '{'.format(1) }}
{{ s|trim(1, 2) }}
{{ s|trim(nonesuch=1) }}
{{ [1, 'a']|sort }}
{{ nums|map('nonesuch')|list }}
{{ range(100001) }}
{{ raise_exception('no') }}
{{ 1|nonesuch }}
{{ 1 is nonesuch }}
{% if 1 %}{{ 1|nonesuch }}{% endif %}
{% if 0 %}{% for n in [] %}{{ 1|nonesuch }}{% endfor %}{% endif %}
{% for n in nil %}{% endfor %}
{% for a, b in nums %}{% endfor %}
{% set a, b = nums %}
{% set d.b = 1 %}
{% set true = 1 %}
{% macro m(a) %}{% endmacro %}{{ m(1, 2) }}
{% macro m(a) %}{% endmacro %}{{ m(1, a=2) }}
{% macro m(a=1, b) %}{% endmacro %}
{% break %}
{% nonesuch %}
{% include 'x' %}
{% if 1 %}
{% endif %}
{% if 1 %}{% endfor %}
{% raw %}a
{{ 1
{{ }}
{{ 1 + }}
{{ (1 }}
{{ 'a }}
{{ 1 ? 2 }}
{{ '\xg' }}
a {# b
""".strip().splitlines()
