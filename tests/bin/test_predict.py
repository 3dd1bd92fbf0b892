import codecs
import csv
import io
import os
from pathlib import Path

import numpy as np
import pytest
from runs import command, status, train_flags
from toy_models import Spy, image_run, photo, supervised, text_run

import alf_like
from alf_like.bin import predict as predict_command
from alf_like.workflow._csv import csv_bytes


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return image_run(tmp_path_factory.mktemp("images"))


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    return text_run(tmp_path_factory.mktemp("texts"))


@pytest.fixture
def predict(capsys):
    """The rows on stdout or, if it exits with 2 as it is told to, the message."""

    def run(root, source, *flags, code=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            predict_command.main([f"--root_dir={root}", f"--input={source}", *flags])
        out, err = capsys.readouterr()
        assert ending.value.code == code, err
        return err if code else list(csv.reader(io.StringIO(out)))

    return run


def test_a_folder_is_read_in_batches_and_gives_a_row_for_each_image(images, predict):
    paths = [photo(f"new/{number // 3}/{number}.PNG", number) for number in range(6)]
    Path("new/.DS_Store").touch()
    Spy.given.clear()
    header, *rows = predict(images, "new")
    assert [len(batch) for batch in Spy.given] == [4, 2]
    assert header == ["path", "class", "probability", "uncertainty"]
    model = alf_like.load_model(images)
    assert [row[0] for row in rows] == paths
    assert [row[1].lstrip("'") for row in rows] == model.predict(paths)
    assert [float(row[2]) for row in rows] == pytest.approx(model.probabilities(paths).max(1))
    assert predict(images, paths[5])[1][:2] == rows[5][:2]


def test_an_unreadable_image_is_named_and_the_old_output_stays(images, predict):
    for number in range(5):
        photo(f"new/{number}.png")
    Path("new/z.png").write_text("no image")
    Path("out.csv").write_text("old")
    assert "new/z.png" in predict(images, "new", "--output=out.csv", code=2)
    assert Path("out.csv").read_text() == "old"
    assert sorted(os.listdir()) == ["new", "out.csv"]


@pytest.mark.parametrize("output", ["new/a.png", "link.csv", "new", "new/a.png/out.csv", ""])
def test_a_bad_output_is_refused_before_the_work(images, predict, output):
    content = Path(photo("new/a.png")).read_bytes()
    os.symlink("new/a.png", "link.csv")
    Spy.given.clear()
    assert "--output" in predict(images, "new", f"--output={output}", code=2)
    assert not Spy.given
    assert Path("new/a.png").read_bytes() == content


def test_the_output_replaces_no_table(texts, predict):
    Path("new.txt").write_text("hello")
    for table in ("./new.txt", texts.parent / "train.csv"):
        assert "would replace" in predict(texts, "new.txt", f"--output={table}", code=2)


@pytest.mark.parametrize(
    ("name", "content", "encoding"),
    [
        ("as_trained.csv", "text:review\n1:café, ok\n", "cp1252"),
        ("other.csv", 'id,review\n1,"café, ok"\n', "utf-8"),
        ("default.tsv", "text\tid\ncafé, ok\t1\n", "utf-8-sig"),
        ("lines.txt", "\ncafé, ok\n", "utf-8"),
    ],
)
def test_table_settings_are_the_runs_where_they_fit(texts, predict, name, content, encoding):
    Path(name).write_text(content, encoding)
    assert [row[0] for row in predict(texts, name)] == ["text", "café, ok"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "id,body\n1,x\n", "column 'review' or 'text'"),
        ("a.csv", "review,text\n,x\n", "line 2: 'review' is empty"),
        ("a.csv", "review\n\0", "Save the file as UTF-8."),
        ("a.png", "", "trained on texts"),
    ],
)
def test_a_bad_table_gets_a_remedy_that_predict_has(texts, predict, name, content, cause):
    Path(name).write_text(content)
    message = predict(texts, name, code=2)
    assert cause in message
    assert "text_table" not in message


def test_a_file_is_safe_and_legible_in_a_spreadsheet(texts, predict):
    Path("new.txt").write_text("=1+1\n猫\n", "utf-8")
    predict(texts, "new.txt", "--output=more/out.csv")
    content = Path("more/out.csv").read_bytes()
    assert content.startswith(codecs.BOM_UTF8)
    rows = list(csv.reader(content.decode("utf-8-sig").splitlines()))[1:]
    assert [row[:2] for row in rows] == [["'=1+1", "'-1"], ["猫", "'-1"]]
    voted = alf_like.load_model(texts).probabilities(["=1+1", "猫"])[:, 0]
    assert [float(row[2]) for row in rows] == pytest.approx(voted)


@pytest.mark.parametrize("cell", ["=a", "+a", "-1", "@a", "\ta", "\ra", "  =a", "\n-a", " \ta"])
def test_text_like_a_formula_is_marked_and_numbers_are_not(cell):
    assert csv_bytes([[cell, "a;=b", -1.5]]).decode() == f'"\'{cell}","a;=b",-1.5\n'


def test_regression_gives_rows_and_values(predict):
    root = supervised("run", "@falling", algorithm="@TwoLayers")
    np.save("new.npy", np.linspace(0, 1, 5)[:, None])
    header, *rows = predict(root, "new.npy")
    assert header == ["row", "value_0", "value_1"]
    expected = np.c_[np.arange(5), alf_like.load_model(root).predict("new.npy")]
    assert np.array(rows, float) == pytest.approx(expected)


def test_train_ends_with_the_test_accuracy_and_the_predict_command():
    settings = {"algorithm_ctor": "@TwoLayers", "data_ctor": "@numbered", "evaluate": True}
    flags = train_flags("run", "import toy_supervised", num_iterations=2, **settings)
    out = command("train", *flags, check=True).stdout
    accuracy = status("run")["eval"]["eval/test_acc"]
    assert f"Finished after 2 epochs, with a test accuracy of {accuracy:.1f}%." in out
    assert "predict --root_dir run --input" in out
    assert "--logdir run" in out
