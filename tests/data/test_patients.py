import random

import pytest

from covid_jax.data.patients import identify_patient
from covid_jax.errors import UserError


def spell_losslessly(number, rng):
    digits = str(number)
    scientific = f"{number:.{len(digits) - 1}E}"
    spelling = rng.choice([digits, f"00{digits}", f"{digits}.0", f"{digits},00", f"'0{digits}", scientific])
    fullwidth = spelling.translate({ord(digit): 0xFF10 + int(digit) for digit in "0123456789"})
    return rng.choice(["", " "]) + rng.choice([spelling, fullwidth]) + rng.choice(["", " "])


@pytest.mark.parametrize("seed", range(3))
def test_keys_are_equal_exactly_for_spellings_of_one_number(seed):
    rng = random.Random(seed)
    for _ in range(300):
        number = rng.randrange(1, 10 ** rng.randint(1, 15))
        headers = [spell_losslessly(number, rng), "", spell_losslessly(number, rng)]
        assert identify_patient(spell_losslessly(number, rng), [], "row").key == str(number)
        assert identify_patient("", headers, "row").key == str(number)
        assert identify_patient("", headers, "row") == identify_patient("", headers[::-1], "row")
        assert identify_patient(str(number + 1), headers, "row").key == str(number + 1)
        with pytest.raises(UserError, match="row has scans with 2 different DICOM PatientIDs"):
            identify_patient(rng.choice(["", str(number)]), [*headers, spell_losslessly(number + 1, rng)], "row")


@pytest.mark.parametrize("seed", range(3))
def test_an_id_that_lost_digits_is_refused(seed):
    rng = random.Random(seed)
    for _ in range(300):
        digit_count = rng.randint(3, 18)
        number = rng.randrange(10 ** (digit_count - 1), 10**digit_count)
        rounded = f"{number:.{rng.randint(0, digit_count - 2)}{rng.choice('eE')}}".replace(".", rng.choice(".,"))
        with pytest.raises(UserError, match="a spreadsheet rounded it"):
            identify_patient(rounded, [], "row")


@pytest.mark.parametrize(
    ("stated_id", "name"),
    [("N/A", "H1"), ("#N/A", "H1"), ("unknown", "H1"), ("-", "H1"), ("0", "0"), ("X", "X"), ("patient0", "patient0")],
)
def test_a_placeholder_is_not_an_id(stated_id, name):
    assert identify_patient(stated_id, ["H1"], "row").name == name


@pytest.mark.parametrize(("first", "second"), [("1,000", "1"), ("1e5", "100000"), ("1.1", "1.10"), ("P017", "P17")])
def test_ids_that_may_differ_are_different_patients(first, second):
    assert identify_patient(first, [], "row").key != identify_patient(second, [], "row").key


@pytest.mark.parametrize("header_ids", [["4711123", "5822234"], ["4.71112E+11"]])
def test_errors_contain_no_id_from_a_header(header_ids):
    with pytest.raises(UserError) as error:
        identify_patient("", header_ids, "row")
    assert "711" not in str(error.value)
