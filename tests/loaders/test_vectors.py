import gzip
import pickle
import subprocess
import sys

import numpy as np
import pytest
import scipy.stats
import torch
from safetensors.torch import load_file, save_file

from endoshot.loaders.common.errors import InputError
from endoshot.loaders.vectors import (
    class_vectors,
    fit_normalization,
    identical_classes,
    name_as_words,
    same_vectors,
)

NAMES = ["Hook", "SpecimenBag", "Grasper"]
PHRASES = ["a hook", "a bag for a specimen", "a grasper"]
TOKENS = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    "a",
    "for",
    "hook",
    "specimen",
    "bag",
    "grasp",
    "##er",
]
WORDS = {"hook": [1, 2], "specimen": [3, 0], "bag": [5, 1], "grasper": [-1, 0.5]}


def encoded(encoder, embedding="labels", names=NAMES, phrases=PHRASES):
    lines = []
    return class_vectors(names, phrases, embedding, str(encoder), lines.append), "\n".join(lines)


def save_bert(folder, seed=0):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(seed)
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=len(TOKENS), **shape)).eval()
    model.save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(TOKENS))
    transformers.BertTokenizer.from_pretrained(folder).save_pretrained(folder)
    return model


def last_layer(model, tokens):
    ids = torch.tensor([[TOKENS.index(token) for token in f"[CLS] {tokens} [SEP]".split()]])
    return model(ids).last_hidden_state[0].detach().numpy()


@pytest.fixture
def glove(tmp_path):
    path = tmp_path / "glove.txt"
    path.write_text("".join(f"{word} {x} {y}\n" for word, (x, y) in WORDS.items()))
    return path


def test_names_are_read_as_words():
    for name in ("SpecimenBag", "specimen_bag", " Specimen - Bag ", "SPECIMEN_BAG", "specimenBag"):
        assert name_as_words(name) == "specimen bag"
    assert [name_as_words(name) for name in ("CTScan", "NA", "PinceÀClips")] == [
        "ct scan",
        "na",
        "pince à clips",
    ]


def test_a_name_is_the_mean_of_its_own_tokens(tmp_path):
    model = save_bert(tmp_path)
    vectors, _ = encoded(tmp_path)
    expected = [last_layer(model, tokens)[1:-1].mean(0) for tokens in ("hook", "specimen bag", "grasp ##er")]
    assert vectors.dtype == np.float32
    np.testing.assert_allclose(vectors, expected, atol=1e-6)
    assert "unknown token" in encoded(tmp_path, names=["Hook \u2695"])[1]
    with pytest.raises(InputError, match='knows no word of "clipper"'):
        encoded(tmp_path, names=["Clipper"])


def test_a_phrase_is_the_sentence_embedding(tmp_path):
    pytest.importorskip("sentence_transformers")
    model = save_bert(tmp_path)
    vectors, _ = encoded(tmp_path, "phrases")
    np.testing.assert_allclose(vectors[1], last_layer(model, PHRASES[1]).mean(0), atol=1e-6)
    with pytest.raises(InputError, match="reads only 512 tokens"):
        encoded(tmp_path, "phrases", ["Hook"], ["hook " * 600])


def test_an_encoder_s_own_prompt_counts_towards_its_length(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    save_bert(tmp_path / "bert")
    prompts = {"prompts": {"own": "hook " * 500}, "default_prompt_name": "own"}
    library.SentenceTransformer(str(tmp_path / "bert"), **prompts).save(str(tmp_path / "prompted"))
    with pytest.raises(InputError, match="reads only 512 tokens"):
        encoded(tmp_path / "prompted", "phrases", ["Hook"], ["hook " * 20])


@pytest.mark.parametrize("embedding", ["labels", "phrases"])
def test_encoding_is_quiet_repeatable_and_leaves_torch_as_it_was(tmp_path, monkeypatch, capfd, embedding):
    pytest.importorskip("sentence_transformers")
    save_bert(tmp_path / "model")
    capfd.readouterr()
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    together, _ = encoded(tmp_path / "model", embedding)
    assert capfd.readouterr() == ("", "")
    assert torch.equal(torch.get_rng_state(), state) and torch.get_num_threads() == threads
    monkeypatch.setenv("ENDOSHOT_CACHE", str(tmp_path / "another cache"))
    assert np.array_equal(encoded(tmp_path / "model", embedding, NAMES[:1], PHRASES[:1])[0], together[:1])
    vectors, said = encoded(tmp_path / "model", embedding)
    assert "Encoding 2 " in said and np.array_equal(vectors, together)


def test_a_second_run_imports_no_encoder(tmp_path):
    save_bert(tmp_path)
    vectors, _ = encoded(tmp_path)
    script = (
        "import sys; from endoshot.loaders.vectors import class_vectors\n"
        f"print(class_vectors({NAMES}, [], 'labels', sys.argv[1], print).tobytes().hex())\n"
        "assert not {'torch', 'transformers', 'gensim'} & set(sys.modules)"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True).strip()
        == vectors.tobytes().hex()
    )


def test_a_changed_model_is_encoded_again(tmp_path):
    save_bert(tmp_path)
    before, _ = encoded(tmp_path)
    save_bert(tmp_path, seed=1)
    assert not np.allclose(encoded(tmp_path)[0], before)


def test_new_texts_are_not_mixed_with_those_of_a_hub_model_s_earlier_weights(monkeypatch):
    weights = np.float32([1, 2])
    monkeypatch.setattr(
        "endoshot.loaders.text.encoders.encode",
        lambda name, kind, texts, **_: np.outer([*map(len, texts)], weights),
    )
    vectors, said = encoded("me/model", names=["Hook", "SpecimenBag"])
    assert said.endswith("me/model: hook, specimen bag")
    assert encoded("me/model", names=["Grasper"])[0].tolist() == [[7, 14]]
    weights[0] = 3
    assert np.array_equal(encoded("me/model", names=["Hook", "SpecimenBag"])[0], vectors)
    with pytest.raises(InputError, match="me/model has changed since its vectors were cached"):
        encoded("me/model", names=["Stapler"])


def test_an_unusable_model_is_refused(tmp_path):
    model = save_bert(tmp_path)
    model.config.num_hidden_layers = 2
    model.config.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"lacks \d+ weights"):
        encoded(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(InputError, match="--label-encoder"):
        encoded(tmp_path)
    with pytest.raises(InputError, match="missing"):
        encoded(tmp_path / "gone")


def test_a_damaged_cache_is_rebuilt(glove, cache):
    vectors, _ = encoded(glove)
    cut, flipped, _ = cache.rglob("*.f32")
    cut.write_bytes(cut.read_bytes()[:5])
    content = flipped.read_bytes()
    flipped.write_bytes(bytes([content[0] ^ 1]) + content[1:])
    again, said = encoded(glove)
    assert said.count("is damaged") == 2 and np.array_equal(again, vectors)
    assert encoded(glove)[1] == ""


def test_binary_word_vectors_need_gensim(tmp_path, monkeypatch):
    rows = (f"{word} ".encode() + np.float32(row).tobytes() for word, row in WORDS.items())
    binary = b"4 2\n" + b"".join(rows)
    for name, content in {"a.bin": binary, "a.bin.gz": gzip.compress(binary), "cut.bin": binary[:-5]}.items():
        (tmp_path / name).write_bytes(content)
    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"needs gensim.*\.vec or \.txt"):
        patch.setitem(sys.modules, "gensim", None)
        encoded(tmp_path / "a.bin")
    pytest.importorskip("gensim")
    for name in ("a.bin", "a.bin.gz"):
        assert encoded(tmp_path / name)[0].tolist() == [[1, 2], [4, 0.5], [-1, 0.5]]
    with pytest.raises(InputError, match=r"cut\.bin: not a whole"):
        encoded(tmp_path / "cut.bin")


def test_word_vectors_as_text(glove, tmp_path):
    for name, header in {"a.vec": b"4 2\n", "a.txt": b""}.items():
        (tmp_path / name).write_bytes(header + glove.read_bytes())
        assert encoded(tmp_path / name)[0].tolist() == [[1, 2], [4, 0.5], [-1, 0.5]]
    with pytest.raises(InputError, match=r'(?s)"clip".*"applier"'):
        encoded(glove, names=["Hook", "ClipApplier"])
    with pytest.raises(InputError, match="a phrase encoder is"):
        encoded(glove, "phrases")


@pytest.mark.parametrize("odd", [b". . . 1 1", b"hook @ home 9 9", b"", b"caf\xe9 1 1", b"cut 1"])
@pytest.mark.parametrize("header", [b"", b"5 2\n"])
def test_an_odd_line_of_word_vectors_harms_no_other_word(glove, header, odd):
    glove.write_bytes(header + odd + b"\n" + glove.read_bytes().replace(b"\n", b" \r\n") + odd)
    assert encoded(glove)[0].tolist() == [[1, 2], [4, 0.5], [-1, 0.5]]


def test_an_odd_line_of_a_word_that_is_needed_is_named(glove):
    glove.write_text(glove.read_text().replace("bag 5 1", "bag 5"))
    with pytest.raises(InputError, match='line 3: "bag" needs 2 numbers'):
        encoded(glove)


@pytest.mark.parametrize(
    ("name", "header", "encoding", "cause"),
    [
        ("a.txt", "", "utf-16", "not UTF-8"),
        ("a.vec", "4 1\n", "utf-8", "has 2 values, not 1"),
        ("a.bin", "4 2\n", "utf-8", "holds text"),
    ],
)
def test_word_vectors_that_are_not_what_they_say(glove, name, header, encoding, cause):
    glove.with_name(name).write_text(header + glove.read_text(), encoding)
    with pytest.raises(InputError, match=cause):
        encoded(glove.with_name(name))


def test_a_fasttext_model(tmp_path):
    fasttext = pytest.importorskip("gensim.models.fasttext")
    model = fasttext.FastText([list(WORDS)], vector_size=4, min_count=1, bucket=50, workers=1, epochs=1)
    fasttext.save_facebook_model(model, str(tmp_path / "a.bin"))
    np.testing.assert_allclose(encoded(tmp_path / "a.bin")[0][0], model.wv["hook"], atol=1e-7)
    with pytest.raises(InputError, match='"hooks"'):
        encoded(tmp_path / "a.bin", names=["Hooks"])


def test_pickles_are_refused(glove, tmp_path):
    glove.write_bytes(pickle.dumps(WORDS))
    with pytest.raises(InputError, match="is a pickle"):
        encoded(glove)
    np.save(tmp_path / "a.npy", np.array([[{}]] * 3))
    with pytest.raises(InputError, match="not a readable"):
        encoded(tmp_path / "a.npy")


def test_a_npy_gives_its_rows_and_needs_no_phrases(tmp_path):
    rows = np.asfortranarray(np.arange(6.0).reshape(3, 2))
    np.save(tmp_path / "a.npy", rows)
    vectors, _ = encoded(tmp_path / "a.npy", "phrases", phrases=[""] * 3)
    assert type(vectors) is np.ndarray and vectors.dtype == np.float32 and np.array_equal(vectors, rows)
    with pytest.raises(InputError, match="class SpecimenBag has no phrase"):
        encoded(tmp_path, "phrases", phrases=["a hook", " ", "a grasper"])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (np.ones((2, 4)), "each of 3 classes"),
        (np.ones(3), "each of 3 classes"),
        (np.full((3, 1), "a"), "not real numbers"),
        (np.array([[1], [np.nan], [2]]), "row 2.*SpecimenBag.*not finite"),
        (np.ones((3, 65_537), np.uint8), "over the limit"),
    ],
)
def test_a_wrong_npy_is_refused(tmp_path, content, cause):
    np.save(tmp_path / "a.npy", content)
    with pytest.raises(InputError, match=cause):
        encoded(tmp_path / "a.npy")


@pytest.mark.parametrize(("kind", "axis"), [("zscore", 0), ("zscore-vector", 1)])
def test_zscores_agree_with_scipy(kind, axis):
    vectors = np.random.default_rng(0).normal(2, 3, (7, 12)).astype(np.float32)
    normalization = fit_normalization(vectors, kind)
    normalized = normalization.apply(vectors)
    assert normalized.dtype == normalization.mean.dtype == normalization.std.dtype == np.float32
    np.testing.assert_allclose(normalized, scipy.stats.zscore(vectors, axis), atol=1e-6)
    assert np.array_equal(normalization.apply(vectors[2:3]), normalized[2:3])


def test_what_is_constant_becomes_zero_and_raw_changes_nothing():
    vectors = np.float32([[0.1, 1], [0.1, 0.1], [0.1, 3]])
    normalization = fit_normalization(vectors, "zscore")
    assert normalization.std[0] == 0
    assert normalization.apply(np.float32([[5, 1]]))[0, 0] == 0
    assert fit_normalization(vectors, "zscore-vector").apply(vectors)[1].tolist() == [0, 0]
    assert np.array_equal(fit_normalization(vectors, "raw").apply(vectors), vectors)
    with pytest.raises(InputError, match="3 dimensions"):
        normalization.apply(np.ones((1, 3)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("embedding", "encoder"),
    [("labels", "google-bert/bert-base-uncased"), ("phrases", "sentence-transformers/all-mpnet-base-v2")],
)
def test_the_default_encoders_put_like_beside_like(embedding, encoder):
    names = ["Scissors", "Knife", "PlasticBag"]
    vectors, _ = encoded(encoder, embedding, names, ["Scissors cut.", "A knife cuts.", "A bag holds things."])
    assert vectors.shape == (3, 768)
    unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    assert unit[1] @ unit[0] > unit[1] @ unit[2]


@pytest.mark.parametrize("embedding", ["labels", "phrases"])
@pytest.mark.parametrize("cause", ["tokenizer is missing", "lacks 16 weights"])
def test_a_broken_model_folder_is_refused_and_nothing_is_cached(tmp_path, cache, embedding, cause):
    save_bert(tmp_path)
    if "tokenizer" in cause:
        for path in (*tmp_path.glob("*token*"), tmp_path / "vocab.txt"):
            path.unlink()
    else:
        tensors = load_file(tmp_path / "model.safetensors")
        renamed = {name.replace("encoder.", "other."): tensor.clone() for name, tensor in tensors.items()}
        save_file(renamed, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match=cause):
        encoded(tmp_path, embedding)
    assert not list(cache.rglob("*.f32"))


@pytest.mark.parametrize("embedding", ["labels", "phrases"])
def test_an_adapter_beside_an_encoder_is_refused(tmp_path, embedding):
    save_bert(tmp_path)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(InputError, match=r"adapter_config\.json.*Merge it"):
        encoded(tmp_path, embedding)


def test_classes_are_identical_up_to_rounding():
    vectors = np.random.default_rng(0).normal(size=(6, 8)).astype(np.float32)
    assert identical_classes("ABCDEF", vectors) == ""
    vectors[[3, 4, 5]] = vectors[1], np.nextafter(vectors[0], 9), vectors[1]
    assert identical_classes("ABCDEF", vectors) == "(A, E), (B, D, F)"


def test_a_npz_file_is_matched_by_name(tmp_path):
    names, vectors = ["grasper", "Other", "specimen bag", "HOOK"], np.arange(8).reshape(4, 2)
    np.savez(
        tmp_path / "a.npz", names=names, vectors=vectors, phrases=["a grasper", "", PHRASES[1], "a  hook"]
    )
    np.savez_compressed(tmp_path / "b.npz", **dict(zip(names, vectors, strict=True)))
    for name in ("a.npz", "b.npz"):
        assert encoded(tmp_path / name, "phrases")[0].tolist() == [[6, 7], [4, 5], [0, 1]]
    with pytest.raises(InputError, match="another sentence for Hook"):
        encoded(tmp_path / "a.npz", "phrases", phrases=["a bent tip", *PHRASES[1:]])


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"names": NAMES[:2], "vectors": np.eye(2)}, "no vector for Grasper"),
        ({"names": [*NAMES, "hook"], "vectors": np.eye(4)}, "two vectors for class hook"),
        ({"names": NAMES, "vectors": np.eye(4)}, "one row for each of 3"),
        ({"names": np.array(NAMES, object), "vectors": np.eye(3)}, "list of str"),
        ({"arr_0": np.eye(3)}, "needs the arrays `names` and `vectors`"),
        ({}, "it has nothing"),
    ],
)
def test_a_npz_file_that_cannot_be_matched(tmp_path, arrays, cause):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=cause):
        encoded(tmp_path / "a.npz")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_vector_that_is_not_finite_equals_none(value):
    plain, odd = np.ones(2), np.array([1, value])
    assert same_vectors(plain, plain + 1e-6)
    assert not any(same_vectors(a, b) for a, b in ((plain, odd), (odd, plain), (odd, odd)))


def test_a_vector_of_nan_is_not_normalised_into_zeros():
    vectors = np.array([[1, 2], [3, 5], [np.nan, np.nan]])
    assert np.isnan(fit_normalization(vectors, "zscore").apply(vectors)).all()


def test_an_encoder_may_be_a_path_object(tmp_path):
    np.save(tmp_path / "v.npy", vectors := np.eye(len(NAMES), dtype=np.float32))
    np.testing.assert_array_equal(class_vectors(NAMES, PHRASES, "labels", tmp_path / "v.npy"), vectors)
