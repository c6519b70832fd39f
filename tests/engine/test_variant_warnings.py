import pytest

from endoshot import InputError, Settings, paper_variants, read_variants
from endoshot.engine.variants import idle_settings

FROZEN = {"backbone": "features.npy"}


@pytest.mark.parametrize(
    ("variants", "start"),
    [
        ([{}], None),
        ([{"loss": "bce", "margin": 0.1}, {"loss": "bce"}], "--margin changes nothing with --loss bce"),
        ([{"loss": "bce", "margin": 0.1}, {"margin": 0.1}], None),
        ([{"loss": "asl", "margin": 0.1}, {}], "--margin changes nothing with --loss asl"),
        ([{"label_encoder": "names.npy"}, {"embedding": "labels"}], "--label-encoder changes nothing"),
        ([{"embedding": "labels", "phrases": {"Hook": "A hook."}}], "--phrases changes nothing"),
        ([FROZEN | {"head": "ridge", "lr": 0.1}], "--lr changes nothing with --head ridge"),
        ([FROZEN | {"head": "adapter", "optimizer": "split"}], "--optimizer changes nothing"),
        ([FROZEN | {"head": "adapter", "lr": 0.1}], None),
        ([{"label_encoder": "names.npy"}], "--label-encoder changes nothing with --embedding phrases"),
        ([{"ranking_weight": 0, "alignment_weight": 0}], "In 0, the losses on the frames have weight 0"),
        ([{"optimizer": "split", "consistency_weight": 0}], "In 0, no loss trains the semantic head"),
        ([{"consistency_weight": 0}], None),
    ],
)
def test_a_setting_without_effect_is_named(variants, start):
    found = idle_settings({str(i): Settings(**own) for i, own in enumerate(variants)})
    assert [line[: len(start or line)] for line in found] == ([start] if start else [])


def test_a_run_warns_of_it(tiny, tmp_path, heard, no_report):
    tiny.train(tmp_path / "run", loss="bce", margin=0.1, epochs=1)
    assert "--margin changes nothing with --loss bce" in heard


@pytest.mark.parametrize(("head", "count"), [("mlp", 6), ("Ridge", 4), ("mine:Linear", 4)])
def test_the_paper_s_variants_are_those_that_the_head_allows(tmp_path, head, count):
    (tmp_path / "study.toml").write_text(f'head = "{head}"')
    variants = paper_variants(Settings(**FROZEN, head=head))
    assert len(variants) == count and read_variants(tmp_path / "study.toml", **FROZEN) == variants


def test_a_variant_s_folder_is_not_taken_for_the_model_whose_name_it_has(tmp_path):
    (tmp_path / "run.json").touch()
    (tmp_path / "resnet18").mkdir()
    (tmp_path / "repeat.toml").write_text('[variants.resnet18]\nbackbone = "resnet18"')
    assert read_variants(tmp_path / "repeat.toml")["resnet18"].backbone == "resnet18"
    (tmp_path / "resnet18" / "config.json").touch()
    assert read_variants(tmp_path / "repeat.toml")["resnet18"].backbone == str(tmp_path / "resnet18")


def test_a_missing_file_of_variants_is_bad_input(tmp_path):
    with pytest.raises(InputError, match=r"gone\.toml: no such file"):
        read_variants(tmp_path / "gone.toml")
