from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from covid_jax.data.cache import PreparedDataset
from covid_jax.data.case import DatasetCase
from covid_jax.data.ground_truth import SliceMetadata
from covid_jax.data.splits.assignment import assign_splits, check_lesions_present
from covid_jax.errors import UserError
from covid_jax.runs.run_directory import SplitEntry

SPLITS = ["train", "val", "test"]


def make_dataset(patients, splits=None, fingerprints=None):
    """Returns a dataset with one single-slice image for each item of `patients`."""
    cases = [
        DatasetCase(f"{index}.png", Path(), str(patient), split=splits and splits[index])
        for index, patient in enumerate(patients)
    ]
    metadata = [SliceMetadata(fingerprint) for fingerprint in fingerprints or map(str, range(len(cases)))]
    return PreparedDataset(cases, [0] * len(cases), metadata, [], None)


def make_split_entries(data, splits):
    rows = zip(data.cases, data.fingerprints, splits, strict=True)
    return [SplitEntry(case.name, case.patient, None, 0, [split], [fingerprint]) for case, fingerprint, split in rows]


def test_the_default_split_is_70_15_15_in_each_class():
    splits = assign_splits(make_dataset(range(100)), [True] * 20 + [False] * 80).tolist()
    assert Counter(splits[:20]) == {"train": 14, "val": 3, "test": 3}
    assert Counter(splits[20:]) == {"train": 56, "val": 12, "test": 12}


@given(st.lists(st.integers(1, 4), min_size=15, max_size=40), st.integers(2, 5))
def test_folds_test_each_patient_once_and_never_divide_one(slice_counts, folds):
    patients = np.repeat(np.arange(len(slice_counts)), slice_counts)
    data, classes = make_dataset(patients, ["train"] * len(patients)), (patients % 2 == 0).tolist()
    splits_by_fold = np.array([assign_splits(data, classes, fold=fold, folds=folds) for fold in range(folds)])
    assert ((splits_by_fold == "test").sum(axis=0) == 1).all()
    for splits in splits_by_fold:
        assert len(set(zip(patients, splits, strict=True))) == len(slice_counts)
        assert len(set(zip(classes, splits, strict=True))) == 6
    assert np.ptp([len(set(patients[(splits == "test") & classes])) for splits in splits_by_fold]) <= 1


def test_predefined_splits_are_kept():
    expected = ["train", "val", "test", "train"]
    assert assign_splits(make_dataset("abcd", expected), [True] * 4).tolist() == expected


def test_an_omitted_split_is_drawn_from_the_training_patients():
    splits = assign_splits(make_dataset(range(9), ["train"] * 7 + ["test"] * 2), [True] * 9).tolist()
    assert Counter(splits[:7]) == {"train": 6, "val": 1}
    assert splits[7:] == ["test"] * 2


def test_a_split_by_slice_divides_patients():
    assert set(assign_splits(make_dataset("a" * 20, ["train"] * 20), [True] * 20, by="slice")) == set(SPLITS)


def test_a_patient_or_an_image_in_two_splits_is_rejected_by_name():
    with pytest.raises(UserError, match=r"b \(val and test: 1\.png, 2\.png\)"):
        assign_splits(make_dataset("abb", SPLITS), [True] * 3)
    with pytest.raises(UserError, match=r"0\.png \(train\) = 2\.png \(test\)"):
        assign_splits(make_dataset("abc", SPLITS, ["x", "y", "x"]), [True] * 3)


def test_blank_slices_are_not_duplicates():
    assert assign_splits(make_dataset("abc", SPLITS, ["", "y", ""]), [True] * 3).tolist() == SPLITS


def test_duplicates_are_assigned_to_one_split():
    splits = assign_splits(make_dataset(range(40), fingerprints=[str(i // 2) for i in range(40)]), [True] * 40)
    np.testing.assert_array_equal(splits[::2], splits[1::2])


def test_too_few_patients_or_no_lesions_are_errors():
    with pytest.raises(UserError, match="Too few patients: with 2"):
        assign_splits(make_dataset("aabb"), [True] * 4)
    with pytest.raises(UserError, match="No mask in this source marks any lesion"):
        check_lesions_present(np.zeros(3, bool), np.array(SPLITS))


def test_folds_exclude_predefined_test_patients():
    data = make_dataset(range(20), ["train"] * 12 + ["val"] * 4 + ["test"] * 4)
    splits_by_fold = np.array([assign_splits(data, [True] * 20, fold=fold, folds=4) for fold in range(4)])
    assert set(splits_by_fold[:, 16:].ravel()) == {"unused"}
    assert ((splits_by_fold[:, :16] == "test").sum(axis=0) == 1).all()


@given(st.integers(10, 100), st.integers(0, 60), st.sampled_from([None, "train"]), st.sampled_from([None, 3]))
def test_patients_keep_their_splits_when_the_dataset_grows(count, added_count, split, folds):
    total = count + added_count
    old, new = (make_dataset(range(size), split and [split] * size) for size in (count, total))
    before = assign_splits(old, [True] * count, fold=1, folds=folds)
    after = assign_splits(new, [True] * total, fold=1, folds=folds, previous=make_split_entries(old, before))
    np.testing.assert_array_equal(after[:count], before)
    assert sum(after == "val") == round(0.15 * total)


def test_previous_splits_are_matched_by_fingerprint_or_by_patient():
    previous = make_split_entries(make_dataset("abc", SPLITS), SPLITS)
    data = make_dataset(["x", "y", "z", "C"], fingerprints=["2", "1", "0", "new"])
    assert assign_splits(data, [True] * 4, previous=previous).tolist() == ["test", "val", "train", "test"]
