"""Which weights are kept as the best."""

import pytest

from fastcore_at.training.validation import beats


@pytest.mark.parametrize(
    "average, strictly, chosen",
    [
        ((80, 51), False, "live"),
        ((80, 51), True, "average"),
        ((82.5, 51), False, "average"),
        ((70, 52), False, "average"),
        ((83, 50), False, "live"),
    ],
)
def test_a_lead_within_the_noise_does_not_outweigh_clean_accuracy(average, strictly, chosen):
    scores = {"live": {"clean": 83, "pgd-10": 50}, "average": {"clean": average[0], "pgd-10": average[1]}}
    wins = beats(scores["average"], scores["live"], 1000, strictly, same_epoch=True)
    assert wins == (chosen == "average")


@pytest.mark.parametrize(
    "new, strictly, wins",
    [
        ((40.3, 27.2), False, True),
        ((40.3, 27.2), True, False),
        ((36.0, 27.2), False, False),
        ((40.3, 25.0), False, False),
        ((28.0, 27.6), False, False),
        ((28.0, 30.0), False, True),
        ((33.0, 27.6), False, True),
    ],
)
def test_an_early_epoch_does_not_stay_best_by_one_image(new, strictly, wins):
    kept = {"clean": 34.1, "pgd-10": 27.4}
    assert beats(dict(zip(kept, new, strict=True)), kept, 613, strictly, same_epoch=False) == wins
