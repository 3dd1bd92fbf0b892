import contextlib
import math
import sys
import time
from pathlib import Path

import gin
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import alf_like
from alf_like._config.gin_session import activated
from alf_like._config.reader import MAX_FILE_BYTES, parse_configuration, read_configuration
from alf_like._config.statements import Macro, Reference, to_text
from alf_like.core.errors import ConfigError


@alf_like.configurable
def gin_file_probe(count: int = 0, anything=None):
    return count, anything


def parse(text):
    return parse_configuration(text, "f.gin", [])


def values_of(configuration):
    return [binding.value for binding in configuration.bindings]


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)


names = st.sampled_from(["inf", "a/b", "a/b/c.D", "_x1"])
leaves = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False),
    st.text("inf'\"\\\n\r\0#%é\u2028\udc80\ufffd"),
    st.binary(),
    st.builds(Reference, names, st.booleans()),
    st.builds(Macro, names),
)
values = st.recursive(
    leaves,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(leaves, inner),
    max_leaves=8,
)


@given(values)
@example([math.inf, -math.inf, -0.0, (1,), (), {(1, 2): "inf"}])
def test_a_written_value_is_read_back_with_its_types(value):
    assert repr(values_of(parse(f"A.b = {to_text(value)}"))) == repr([value])


@pytest.mark.parametrize("value", [math.nan, {1}, [object()]], ids=["nan", "set", "object"])
def test_a_value_that_gin_cannot_read_is_not_written(value):
    with pytest.raises(TypeError, match="cannot be written"):
        to_text(value)


def test_scopes_macros_blocks_and_imports_are_written_back_one_to_a_line():
    text = "import a.b\nfrom c import d\nLR = 1e-3\ns/t/m.Adam:\n  lr = %LR\n  x = ('' 'a'\n 'b')"
    assert str(parse(text)).splitlines() == [
        "import a.b",
        "import c.d",
        "LR = 0.001",
        "s/t/m.Adam.lr = %LR",
        "s/t/m.Adam.x = 'ab'",
    ]


TEXT = "# Réglages\nA.b = [1,  # où\n       2]\n\nA.c = 'x'\n"


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(TEXT.encode("utf-8-sig"), id="bom"),
        pytest.param(TEXT.encode("cp1252"), id="cp1252 in comments"),
        pytest.param(TEXT.replace("\n", "\r\n").encode(), id="crlf"),
        pytest.param(TEXT.replace("\n", "\r").encode(), id="cr"),
        pytest.param(TEXT.replace("\n", " \t\n    ").encode(), id="indented"),
        pytest.param(TEXT.replace("A.b", "\tA.b").encode(), id="one line indented"),
        pytest.param(TEXT.rstrip().encode(), id="no final newline"),
    ],
)
def test_files_from_any_editor_give_the_same_values_and_lines(content):
    Path("f.gin").write_bytes(content)
    found = [(b.value, b.where) for b in read_configuration(["f.gin"]).bindings]
    assert found == [([1, 2], "f.gin:2"), ("x", "f.gin:5")]


@pytest.mark.parametrize("content", [TEXT.encode("utf-16"), "A.b = 'é'".encode("cp1252")])
def test_values_in_another_encoding_are_refused_rather_than_garbled(content):
    Path("f.gin").write_bytes(content)
    with pytest.raises(ConfigError, match=r"f\.gin:1: this is not UTF-8"):
        read_configuration(["f.gin"])


def test_carriage_returns_in_a_flag_end_a_line():
    assert values_of(read_configuration([], ["A.b = 1\r", "\rA.c = 2"])) == [1, 2]


@pytest.mark.parametrize(
    ("text", "line", "problem"),
    [
        ("A.b = CartPole", 1, "syntax error"),
        ("A.b = 0,5", 1, "syntax error"),
        ("A.b =\nA.c = 1", 1, "syntax error"),
        ("A.b = 'open\nA.c = 1", 1, "syntax error"),
        ("A.b = 'a' b'b'", 1, "syntax error"),
        ("A.b = -%SIZE", 1, "minus sign"),
        ("A.b = [-@f()]", 1, "minus sign"),
        ("A.b = 1j", 1, "complex or too large"),
        ("A.b = \u201cx\u201d", 1, "syntax error"),
        ("A.b = [1,\n 2]\n\nA.c = [3,\n 4,\n", 4, "never closed"),
        ("A.b = [1,\n 2]\nA.c = '''x\n\n", 3, "never closed"),
        ("A.b = (1,\n# note\nA.c = 2", 3, "bracket on line 3 is still open"),
        ("A.b = [1,\n 2]\nA.c = {[]: 1}", 3, "dictionary's key"),
        ("    A.b = 1\n  A.c = 2", 2, "indented unlike"),
        ("A.b = 1\ninclude 'nowhere.gin'", 2, "there is no file"),
    ],
)
def test_an_error_names_its_line_and_cause(text, line, problem):
    with pytest.raises(ConfigError, match=rf"^f\.gin:{line + 2}: .*{problem}"):
        parse(f"# Two lines come first.\n\n{text}")


def test_later_statements_follow_includes_and_flags_come_last():
    write(
        {
            "sub/main.gin": "x = 1\ninclude 'both.gin'\ninclude 'cwd'\nx = 4\ninclude 'both.gin'",
            "sub/both.gin": "x = 2",
            "both.gin": "x = 'not beside the including file'",
            "cwd.gin": "x = 3",
        }
    )
    configuration = read_configuration(["sub/main", "cwd.gin"], ["x = 5"])
    assert values_of(configuration) == [1, 2, 3, 4, 2, 3, 5]
    assert configuration.module_folders == [str(Path("sub").resolve()), str(Path.cwd())]


def test_a_file_may_include_the_bundled_example_of_its_own_name():
    bundled = values_of(read_configuration(["ppo_cart_pole"]))
    write({"ppo_cart_pole.gin": "include 'ppo_cart_pole.gin'\nx = 1"})
    assert "CartPole-v1" in bundled
    assert values_of(read_configuration(["ppo_cart_pole"])) == [*bundled, 1]


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("ppo_cartpole", "Did you mean 'ppo_cart_pole.gin'"),
        ("sub/mien.gin", "Did you mean 'sub/mine.gin'"),
        *(
            pytest.param(name, "there is no file", id=ascii(name[:12]))
            for name in [
                "",
                "sub",
                "a\0/b",
                "~no_such_user/a",
                "~\0",
                "x" * 5000 + "/a",
                "\ud800/a",
            ]
        ),
    ],
)
def test_a_missing_file_is_refused_with_advice(name, advice):
    write({"sub/mine.gin": ""})
    with pytest.raises(ConfigError, match=advice):
        read_configuration([name])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"0.gin": "include '1'", "1.gin": "\ninclude './0'"}, r"1\.gin:2: .* including itself"),
        ({f"{n}.gin": f"include '{n + 1}'" for n in range(60)}, "too many includes"),
        (
            {f"{n}.gin": f"include '{n + 1}'\n" * 2 for n in range(30)} | {"30.gin": ""},
            "too many includes",
        ),
        ({"0.gin": "#" * (MAX_FILE_BYTES + 1)}, "characters at most"),
        (
            {"0.gin": "include '1'\n" * 9, "1.gin": "#" * (MAX_FILE_BYTES // 2)},
            "characters at most",
        ),
    ],
    ids=["cycle", "deep", "doubling", "large", "large in all"],
)
def test_endless_or_huge_includes_are_refused(files, message):
    write(files)
    with pytest.raises(ConfigError, match=message):
        read_configuration(["0.gin"])


@pytest.mark.parametrize(
    "lines",
    [
        ["M0 = 1", *(f"M{n + 1} = [%M{n}, %M{n}]" for n in range(25))],
        ["M0 = 1", *(f"M{n + 1} = %M{n}" for n in range(1100))],
        [f"M{n} = %M{n + 1}" for n in range(1100)],
        ["M0 = " + "[" * 300 + "]" * 300],
    ],
    ids=["doubling", "chain", "forward chain", "brackets"],
)
def test_values_that_grow_too_large_or_deep_are_refused(lines):
    with pytest.raises(ConfigError, match=r"f\.gin:\d+: (macros expand too far|brackets are nest)"):
        parse("\n".join(lines))


@pytest.mark.parametrize(
    "text",
    ["x = " + "'a' " * 10_000, "x =" + " " * 50_000 + "$", "x = '''" + "a\n" * 50_000],
    ids=["adjacent strings", "spaces", "open quote"],
)
def test_long_input_does_not_take_quadratic_time(text):
    start = time.process_time()
    with contextlib.suppress(ConfigError):
        parse(text)
    assert time.process_time() - start < 3


PIECES = [
    *"()[]{},:=@%-/.'\"#\\\n\r\t\f\0 é\ufeff\udc80\ud800",
    *["A.b", "x = ", "\n  ", "'''", "'a'", "b'a'", "1", "1j", "None", "0x" + "f" * 4000, "f'{"],
    *["import ", "from ", " as ", "include ", "A:\n b = "],
]


@settings(max_examples=400)
@given(st.sampled_from(["", "x = ", "x = ["]), st.lists(st.sampled_from(PIECES), max_size=8))
def test_any_text_is_refused_with_its_line_or_can_be_written_back(start, pieces):
    try:
        configuration = parse(start + "".join(pieces))
    except ConfigError as error:
        assert error.message.startswith("f.gin:")
    else:
        assert values_of(parse(str(configuration))) == values_of(configuration)


def test_bindings_hold_inside_their_block_only():
    path, operative = list(sys.path), gin.operative_config_str()
    outer = parse_configuration("N = 1e3\ngin_file_probe.count = %N", "f.gin", ["folder"])
    with activated(outer):
        with pytest.raises(KeyError), activated(parse("gin_file_probe.anything = 'inner'")):
            assert gin_file_probe() == (0, "inner")
            raise KeyError
        assert gin_file_probe() == (1000, None)
        assert "folder" in sys.path
    assert (sys.path, gin.operative_config_str()) == (path, operative)
    assert gin_file_probe() == (0, None)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("gin_file_probe.cuont = 1", "Did you mean 'count'"),
        ("gin_file_prob.count = 1", "Did you mean 'gin_file_probe'"),
        ("gin_file_probe.count = 'many'", "must be a whole number"),
        ("gin_file_probe.count = %MISSING", "not defined"),
        ("LOOP = [%LOOP]", "in terms of itself"),
        ("import no_such_module", "cannot import"),
    ],
)
def test_a_bad_binding_names_its_line_and_leaves_nothing_bound(line, message):
    configuration = parse(f"gin_file_probe.anything = 1\n{line}")
    with pytest.raises(ConfigError, match=rf"^f\.gin:2: .*{message}"), activated(configuration):
        pass
    assert gin_file_probe() == (0, None)
