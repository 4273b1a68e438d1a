import contextlib
import csv
import io

import pytest
from data_forms import COLOUR, LABELS, NAMES, class_folders, expected, in_memory, pairs, save
from hypothesis import given
from hypothesis import strategies as st

from cloneward.data.load import open_data, open_images
from cloneward.data.readers.filesystem import Tree
from cloneward.data.readers.image_folder import read_image_files
from cloneward.data.readers.parts import Source
from cloneward.data.readers.table import read_text
from cloneward.errors import InputError

TREE = Tree("pets", [in_memory(f"{name}.png", b"") for name in "abc"])
CLEAN = "file,label\na.png,cat\nb.png,café\nc.png,cat\n"


def parts(content):
    file = in_memory("t.csv", content if isinstance(content, bytes) else content.encode())
    return read_image_files([file], TREE, Source("pets"), explicit=True)


def labels(content):
    (part,) = parts(content)
    return [(image.name[0], label) for image, label in zip(part.images, part.labels, strict=True)]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace(",", ";").replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("\n", "\r").encode("cp1252"),
        CLEAN.replace("\n", ",,\n,,,\n\n"),
        CLEAN.replace(",", " , "),
        CLEAN.removeprefix("file,label\n"),
        CLEAN.replace("file,label", "Datei,Klasse"),
        CLEAN.replace("b.png", "file,label\n# checked\nb.png"),
        "Pets, spring, by kind;\n\n" + CLEAN.replace(",", ";"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN + "Total,3\n",
        "label,id\ncat,a\ncafé,b\ncat,c\n",
        ",image,width,Class\n0,a.png,5,cat\n1,b.png,6,café\n2,c.png,7,cat\n",
        "file,cat,café\na.png,1.0,0.00e+00\nb.png,0,1\nc.png,1,0\n",
        "file,cat,café\nname,[0/1],[0/1]\na.png,1,0\nb.png,0,1\nc.png,1,0\n",
        "Datei,cat,café\n,(kg),(m)\na,1,0\nb,0,1\nc,1,0\n",
        "file,cat,café\na.png,1,\nb.png,0,1\nc.png,1,0\n",
        "file,cat,café,remarks\na.png,True,False,blurred\nb.png,False,True,\nc.png,True,False,\n",
    ],
)
def test_forms_that_spreadsheets_save(content):
    assert labels(content) == [("a", "cat"), ("b", "café"), ("c", "cat")]


@pytest.mark.parametrize("word", ["café", "niño", "œuf", "€", "à", "Ærø", "ÉÉ"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-be", "utf-32"])
def test_short_texts_that_detectors_misread(word, encoding):
    text, notes = f"dog\n{word}\ncat\n", []
    assert read_text(in_memory("classes.txt", text.encode(encoding)), notes) == text
    assert any("Windows-1252" in note for note in notes) == (encoding == "cp1252")


def test_a_comma_in_every_label_is_not_the_delimiter():
    assert labels("a.png;tench, Tinca\nb.png;carp, Carassius\n") == [
        ("a", "tench, Tinca"),
        ("b", "carp, Carassius"),
    ]


def test_numbers_win_over_names_for_the_same_classes():
    assert labels("file,class_name,class_id\na.png,cat,1\nb.png,dog,0\n") == [("a", "1"), ("b", "0")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("b.png", "x.png"), "Line 3 of t.csv names 'x.png'"),
        ("x.png,cat\na.png,cat\n", "Line 1 of t.csv names 'x.png'"),
        ("id,label\nx,cat\na,cat\n", "Line 2 of t.csv names 'x'"),
        ("id,label\na,cat\nx,cat\n", "Line 3 of t.csv names 'x'"),
        ("file,cat,dog\na.png,1,0\nb.png,0,\nc.png,0,1\n", "Line 3 of t.csv has a 1 under 0 of"),
        ("file,cat,dog\na.png,1,0\nb.png,1,1\nc.png,0,1\n", "Line 3 of t.csv has a 1 under 2 of"),
        ("file,cat,dog\na.png,1,0\nb.png,0,1\nc.png,0,x\n", "Line 4 of t.csv has 'x' under 'dog'"),
        (CLEAN.replace("café", ""), "Line 3 of t.csv has no label"),
        (CLEAN.replace("café", "ねこ、いぬ").encode("shift-jis"), "Line 3 of t.csv .* unknown encoding"),
        (CLEAN.replace("café", '"café'), "quote opens on line 3 of t.csv"),
        ("file,label,split\na.png,cat,train\nb.png,cat,tset\n", "Line 3 of t.csv has the split 'tset'"),
        ("file,kind,size\na.png,cat,1\nb.png,cat,2\n", "kind, size. Head that one 'label'"),
    ],
)
def test_faults_name_their_line(content, message):
    with pytest.raises(InputError, match=message):
        labels(content)


@given(
    st.lists(st.text("ab é犬,;\t|\"'<", min_size=1).map(lambda text: f"x{text}x"), min_size=3, max_size=3),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le"]),
    st.sampled_from([[], [["file", "label"]], [["Title"], [], ["file", "label"], ["", ""]]]),
)
def test_round_trip(names, delimiter, ending, quoting, encoding, above):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator=ending, quoting=quoting)
    writer.writerows([*above, *zip(["a.png", "b.png", "c.png"], names, strict=True)])
    assert labels(text.getvalue().encode(encoding)) == list(zip("abc", names, strict=True))


@given(
    st.lists(
        st.sampled_from([b"a.png", b"x.png", b"b", b"label", b"#", b"1", *map(str.encode, ',;\n"\0')])
        | st.binary(max_size=3)
    )
)
def test_any_bytes_are_refused_or_name_only_files_that_exist(pieces):
    with contextlib.suppress(InputError):
        assert all(image in TREE.files for part in parts(b"".join(pieces)) for image in part.images)


@pytest.fixture
def folder(tmp_path):
    for row, image in enumerate(COLOUR):
        save(tmp_path / f"images/{row}.png", image)
    return tmp_path


@pytest.mark.parametrize(
    "line",
    [
        "images/{row}.png,{name}",
        "./images/{row}.png,{label}.0",
        "{row}.PNG,{name}",
        "{row},{label}",
        "{row}.0,{label:e}",
        "C:\\Users\\me\\images\\{row}.png,{name}",
    ],
)
def test_a_table_finds_its_images(folder, line):
    lines = [line.format(row=row, label=label, name=NAMES[label]) for row, label in enumerate(LABELS)]
    (folder / "labels.csv").write_text("\n".join(["image,label", *lines]))
    assert pairs(open_images(folder)) == pairs(open_images(folder / "labels.csv")) == expected()


@pytest.mark.parametrize("heading", ["split", "fold"])
def test_a_split_column_and_paths_that_lead_out_of_the_folder(folder, heading):
    lines = [
        f"../images/{row}.png,{label},{'train' if row < 9 else 'test'}" for row, label in enumerate(LABELS)
    ]
    (folder / "lists").mkdir()
    (folder / "lists/all.csv").write_text("\n".join([f"path,label,{heading}", *lines]))
    assert pairs(open_data(folder / "lists/all.csv").test) == expected(COLOUR[9:], LABELS[9:])


def test_a_table_in_each_split_folder(tmp_path):
    for split, row in (("train", 0), ("test", 1)):
        save(tmp_path / split / "a.png", COLOUR[row])
        (tmp_path / split / "metadata.csv").write_text("file_name,label\na.png,4\n")
    assert pairs(open_data(tmp_path).test) == expected(COLOUR[1:2], [4])


def test_two_labels_for_one_image_are_refused(folder):
    (folder / "labels.csv").write_text("0.png,cat\n1.png,dog\n0.png,dog\n")
    with pytest.raises(InputError, match=r"line 3 .* also listed as 'cat'"):
        open_data(folder)


def test_a_table_of_something_else_does_not_replace_class_folders(tmp_path):
    def write(heading, values):
        lines = (f"{NAMES[LABELS[row]]}/{row:02}.png,{value}" for row, value in enumerate(values))
        (tmp_path / "t.csv").write_text("\n".join([f"file,{heading}", *lines]))

    class_folders(tmp_path)
    write("Klasse", LABELS)
    assert pairs(open_images(tmp_path)) == expected()
    halves = [0, 1] * 6
    write("reviewed", halves)
    with pytest.raises(InputError, match=r"t\.csv groups the images otherwise"):
        open_images(tmp_path)
    assert pairs(open_images(tmp_path / "t.csv")) == expected(labels=halves)
    write("label", halves)
    assert pairs(open_images(tmp_path)) == expected(labels=halves)


@pytest.mark.parametrize(
    ("names", "encoding"), [("кошка собака", "cp1251"), ("犬 猫", "shift-jis"), ("ネコ イヌ", "shift-jis")]
)
def test_labels_in_another_encoding_are_refused(folder, names, encoding):
    (folder / "t.csv").write_text("file,label\n0.png,{}\n1.png,{}".format(*names.split()), encoding)
    with pytest.raises(InputError, match=r"Line \d of .*t\.csv .* encoding\. Save the file as UTF-8"):
        open_data(folder)
    (folder / "t.csv").write_text(f"file,label,remark\n0.png,0,{names}\n1.png,1,", encoding)
    assert "not UTF-8" in open_data(folder).notes[0]
    (folder / "classes.txt").write_text(names.replace(" ", "\n"), encoding)
    with pytest.raises(InputError, match=r"classes\.txt .* encoding"):
        open_data(folder)


def test_skipped_lines_and_images_are_named(folder):
    (folder / "t.csv").write_text("file,label\n0.png,cat\n1.png,dog\n2.pgn,cat\n")
    said = " ".join(open_data(folder).notes)
    assert "were skipped: 4." in said and "not used, 10 in all: images/10.png" in said
