import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from alf_like import ConfigError
from alf_like.data.sources import _classes, _text_file
from alf_like.data.sources.table import read_texts, text_table

CLEAN = 'text,label\n"Café, ""fine""\nreally",pos\nNA,neg\n'
ROWS = [('Café, "fine"\nreally', "pos"), ("NA", "neg")]


def write(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def rows_of(name, content, **options):
    data = text_table(write(name, content), **options)
    texts, labels = data.train.take(np.arange(len(data.train)))
    return [(text, data.format.class_names[label]) for text, label in zip(texts, labels)]


def test_samples_are_texts_with_the_numbers_of_their_sorted_labels():
    data = text_table(write("a.csv", CLEAN), test_path=write("b.jsonl", '{"text":1,"label":"POS"}'))
    assert (data.format.kind, data.format.input_spec) == ("text", None)
    assert data.format.class_names == ("neg", "pos")
    texts, labels = data.train.take(np.array([1, 0]))
    assert (texts, labels.tolist(), labels.dtype) == (["NA", ROWS[0][0]], [0, 1], torch.int64)
    assert data.train.keys() == [ROWS[0][0], "NA"]
    assert (data.test.keys(), data.test.labels.tolist()) == (["1"], [1])


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "Reviews, March\n,\n" + CLEAN + "\n,\n",
        CLEAN.replace("text,label", " Text , LABEL,,"),
        CLEAN.replace("NA,", "text,label\nNA, "),
        'sep=;\nid;label;text\n1;pos;"Café, ""fine""\nreally"\n2;neg;NA',
        'label\ttext\npos\t"Café, ""fine""\nreally"\nneg\tNA',
        "\n\n".join(json.dumps({"Label": label, "text": text}) for text, label in ROWS),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(content):
    assert rows_of("a.txt", content) == ROWS


def test_columns_delimiter_and_encoding_can_be_named():
    content = "y:x\na:é\nb:null\n".encode("cp1252")
    options = {"text_column": "x", "label_column": "y", "delimiter": ":", "encoding": "cp1252"}
    assert rows_of("a.csv", content, **options) == [("é", "a"), ("null", "b")]


def test_a_very_long_text_is_read_whole():
    text, limit = "so, long\n" * 50_000 + "end", csv.field_size_limit()
    assert rows_of("a.csv", f'text,label\n"{text}",a\nx,b')[0] == (text, "a")
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize("order", [1, -1])
def test_stray_quotes_in_tsv_swallow_no_rows(order):
    rows = [('"opens', "a"), ("plain", "b"), ('a 6"', "a"), ('"So" what', "b"), ('"last', "a")]
    content = "\n".join("\t".join(row[::order]) for row in [("text", "label"), *rows])
    assert rows_of("a.tsv", content) == rows


def test_spellings_of_a_label_are_one_class(caplog):
    labels = [1, "1", 1.0, "1e0", "2.0", "Pos", " pos ", "pos", "pos.", True, "TRUE", True]
    content = "\n".join(json.dumps({"text": "x", "label": label}) for label in labels)
    found = [label for _, label in rows_of("a.jsonl", content)]
    assert found == ["1"] * 4 + ["2"] + ["pos"] * 4 + ["true"] * 3
    assert "the labels 'pos', 'Pos', 'pos.' count as one class" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "Title\ntexts;y\n", "line 2: .* only 'texts', 'y'. Did you mean 'texts'"),
        ("a.csv", "text,class\n", "line 1: there is no column 'label'.*text_table.label_column"),
        ("a.csv", "text,label,label\n", "line 1: 2 columns are named 'label'"),
        ("a.csv", CLEAN + "x, \n", "line 5: 'label' is empty"),
        ("a.csv", CLEAN + '"",pos\n', "line 5: 'text' is empty"),
        ("a.csv", CLEAN + "x,y,pos\n", "line 5: the header has 2 cells and this row has 3"),
        ("a.csv", CLEAN + "x\n", "line 5: the header has 2 cells and this row has 1"),
        ("a.csv", CLEAN + '"x,pos\ny,neg\n', "line 5: a quote is not closed"),
        ("a.csv", CLEAN + '"x,pos\n"y",neg\n', "line 5: a quote is not closed"),
        ("a.csv", "text,label\nx,a\ny,A\n", "line 2: .* needs two classes"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.csv", "\n", "is empty"),
        ("a.csv", CLEAN.encode("cp1252"), "line 2: .*text_table.encoding"),
        ("a.csv", "text,label".encode("utf-16-le"), "line 1: .*text_table.encoding"),
        ("a.xlsx", "PK", "Save it as CSV"),
        ("a.jsonl", '\n{"text": "x",', "line 2: this is not JSON"),
        ("a.json", '[{"text": "x", "label": 1}]', "line 1: this is no JSON object"),
        ("a.jsonl", '{"text": "x", "label": NaN}', "line 1: 'label' is empty"),
        ("a.jsonl", '{"text": "x", "label": [1]}', "line 1: 'label' is a list"),
        ("a.jsonl", '{"text": "x\\ud83d", "label": 1}', "line 1: 'text' holds half of a character"),
    ],
)
def test_a_bad_file_is_reported_by_line(name, content, message):
    with pytest.raises(ConfigError, match=f"^{name}.*{message}"):
        text_table(write(name, content))


@pytest.mark.parametrize(
    ("parameter", "value", "message"),
    [
        ("test_path", "b.csv", "b.csv, line 2: no training row .* 'poss'. Did you mean 'pos'"),
        ("test_path", "c.csv", "c.csv: cannot read the file"),
        ("delimiter", "tab", "must be one character"),
        ("encoding", "ansii", "is no text encoding"),
        ("label_column", "text", "both the text and the label"),
    ],
)
def test_an_error_names_the_parameter_at_fault(parameter, value, message):
    write("b.csv", "text,label\nx,poss\n")
    with pytest.raises(ConfigError, match=message) as caught:
        text_table(write("a.csv", CLEAN), **{parameter: value})
    assert caught.value.parameter == f"text_table.{parameter}"


@pytest.mark.parametrize(
    ("module", "limit"), [(_text_file, "_MAX_BYTES"), (_classes, "_MAX_CLASSES")]
)
def test_a_file_past_a_limit_is_refused(module, limit, monkeypatch):
    monkeypatch.setattr(module, limit, 1)
    with pytest.raises(ConfigError, match="limit"):
        text_table(write("a.csv", CLEAN))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeffa; text\r\n\r\ntext\r\n"),
        ("a.csv", "text\na; text\ntext\n"),
        ("a.tsv", "Title\nlabel\ttext\n\ta; text\n\ttext\n"),
        ("a.jsonl", '{"text": "a; text"}\n{"text": "text"}'),
    ],
)
def test_texts_are_read_without_labels(name, content):
    assert read_texts(write(name, content)) == ["a; text", "text"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", 'text\n"a\nb"\n', "one quoted text or several"),
        ("a.csv", "id,review\n1,text\n2,b\n", "no column 'text', only 'id', 'review'"),
        ("a.txt", " \n", "is empty"),
    ],
)
def test_texts_are_not_guessed(name, content, message):
    with pytest.raises(ConfigError, match=message):
        read_texts(write(name, content))


_characters = st.sampled_from("\",;|\t\n '\\a\u2028") | st.characters(
    codec="utf-8", exclude_characters="\0\r"
)


@pytest.mark.parametrize("delimiter", [",", ";", "\t", None])
@given(
    texts=st.lists(st.text(_characters).map(str.strip).filter(bool), min_size=2, max_size=6),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    order=st.sampled_from([1, -1]),
)
def test_what_a_writer_wrote_is_read_back(delimiter, texts, quoting, order):
    if delimiter == "\t":  # With both tabs and line breaks, a text looks like rows of plain TSV.
        texts = [text.replace("\t", " ") if "\n" in text else text for text in texts]
    rows = [(text, "ab"[index % 2]) for index, text in enumerate(texts)]
    out = io.StringIO()
    if delimiter:
        writer = csv.writer(out, delimiter=delimiter, quoting=quoting)
        writer.writerows(row[::order] for row in [("text", "label"), *rows])
    else:
        out.writelines(
            json.dumps({"text": t, "label": y}, ensure_ascii=False) + "\n" for t, y in rows
        )
    assert rows_of("table", out.getvalue()) == rows
