import pytest

from tests.grammar.test_grammars import compiler, takes
from tokenlane import InvalidInput

NESTED = r"""
# A list of strings and lists.
root ::= "[" ws ( item ("," ws item)* )? "]"
item ::= root |
         a-String  # It may hold a "#".
a-String ::= "\"" ( [^"\\\x00-\x1F] | "\\" ["\\/n] )* "\""
ws ::= | " "
"""


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('root ::= "yes" | "no"', ["yes", "no"], ["", "yesno"]),
        ('root ::= word "s"\r\nword ::= [a-z]+\r\n', ["owls", "ss"], ["owl", "s"]),
        ('root ::= "a" "bc" | "abd"', ["abc", "abd"], ["ab"]),
        (r'root ::= "\u00e9\U0001F989\x41\[\]#\t"', ["é🦉A[]#\t"], ["é"]),
        (r"root ::= [\u00e0-\u00ff/&&~-]+ [^\]a]", ["é/&~-\n"], ["é]", "éa", "ab"]),
        ("root ::= . .{ 1, 2 } [0-9]{2}", ["\n🦉12", "abc12"], ["a12", "abcd12"]),
        ('root ::= start{2,} ("!" | )\nstart ::= "a"', ["aa", "aaa!"], ["a", "aa!!"]),
        (NESTED, ["[]", '[ "a #\\n", [["é"]],[]]'], ["[", '["\n"]', "[  ]"]),
    ],
)
def test_a_grammar_takes_its_own_language(grammar, good, bad):
    assert [text for text in good + bad if takes("smollm2", text, gbnf=grammar)] == good


@pytest.mark.parametrize(
    ("grammar", "message"),
    [
        ('start: "a"', "must begin with a rule"),
        ('answer ::= "a"', "no rule 'root'"),
        ("root ::= other", "no rule 'other'"),
        ('root ::= "a" ::= "b"', "a name must stand"),
        ('root ::= "a" "', "unclosed"),
        ('root ::= ("a"', "cannot be used"),
        (r'root ::= "\q"', "bad escape"),
        (r'root ::= "\ud800"', "bad escape"),
        ("root ::= <think>", "names a token"),
        ("root ::= " + '"\\' * 50_000, "unclosed"),
        ("root ::= " + "[" * 200_000, "unclosed"),
        (
            "root ::= r0\n" + "".join(f"r{n} ::= r{n + 1}\n" for n in range(9000)) + "r9000 ::= .",
            "complex",
        ),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_grammar_is_refused(grammar, message):
    with pytest.raises(InvalidInput, match=message):
        compiler("smollm2").compile(gbnf=grammar)
