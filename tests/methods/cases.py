"""Each method and part, beside its transcription and the branches that a test of it must reach."""

from collections.abc import Mapping
from typing import NamedTuple

from tests.methods.transcriptions import las, law, learned, multi_step, penalties, starts, stored


class Case(NamedTuple):
    method: str
    definition: type
    options: Mapping = {}
    constants: Mapping = {}
    """The same options, as the transcription names them."""
    reaches: set = frozenset()
    epochs: int = 1
    rates: tuple = ()
    """The learning rate of each epoch, if it changes."""


def both(*names):
    return {*names, *(f"no {name}" for name in names)}


def regularized(regularizer, penalty, weight, min_max):
    options = {"regularizer": regularizer, **({"min_max": True} if min_max else {"reference": "start"})}
    return Case(
        "fgsm-br", law.Regularized, options, {"penalty": penalty, "weight": weight, "min_max": min_max}
    )


def in_l2(case, eps=0.5):
    options, constants = {"norm": "l2", "eps": eps}, {"l2": True, "eps": eps}
    return case._replace(options={**case.options, **options}, constants={**case.constants, **constants})


def strategic(method, definition, options=(), constants=(), reaches=(), **rest):
    """With a small strategy network, that learns at every second batch unless `options` say otherwise."""
    options = {"strategy_model": "tests.support.tiny:tiny_resnet", "strategy_every": 2, **dict(options)}
    constants = {**dict(constants), "k": options["strategy_every"]}
    return Case(method, definition, options, constants, {"strategy step", *reaches}, **rest)


GATE = both("gate")
LAW_CIFAR100 = {
    "reference": "start",
    "regularizer_weight": 42,
    "smoothing": 0.5,
    "gate_threshold": 0.55,
    "gate_offset": 1,
    "ema_decay": 0.9998,
}
N_FGSM = {"init": "uniform", "init_scale": 2, "step_scale": 1, "project": False}
STEADYING = both("window", "gap", "rise")
PENALTIES = [
    ("guided", "guided", 10),
    ("nuclear", "nuclear", 4.5),
    ("lipschitz", "released", 12),
    ("lipschitz-paper", "literal", 14),
]

DROP = {"epochs": 2, "rates": (0.01, 0.002)}
PAPER = {"las_preset": "paper"}
SHORT = (
    {"steps_range": (1, 3), "ahead_attack": "pgd-2"},
    {"ranges": ((3, 15), (1, 3), (1, 5)), "ahead_steps": 2},
)

MULTI_STEP = {
    "trades": Case("trades", multi_step.Trades),
    "mart": Case("mart", multi_step.Mart),
    "awp": Case("awp", multi_step.Awp),
    "trades-awp": Case(
        "trades-awp", multi_step.TradesAwp, {"perturb_from": 0.5}, {"gamma_from": 1}, both("perturbation"), 2
    ),
    "friendly": Case(
        "friendly",
        multi_step.Friendly,
        reaches={"tau 0", "tau 1", "tau 2", "survivor", *both("freeze")},
        epochs=3,
    ),
    "cat": Case("cat", multi_step.Cat, {"first_lesson": 2}, {"lesson": 2}),
    "dart": Case("dart", multi_step.Dart, reaches={"some frozen"}, epochs=2),
    "las-at": strategic("las-at", las.LasAt, reaches={"no strategy step"}, **DROP),
    "las-trades": strategic("las-trades", las.LasTrades, **DROP),
    "las-awp": strategic("las-awp", las.LasAwp),
}

CASES = {
    "law": Case("law", law.Law, reaches=GATE, epochs=2),
    "law-cifar100": Case("law", law.LawCifar100, LAW_CIFAR100, reaches=GATE, epochs=2),
    "law-paper": Case("law-paper", law.LawPaper, reaches=GATE, epochs=2),
    "law-paper-clean-gate": Case(
        "law-paper", law.LawPaper, {"gate_reference": "clean"}, {"clean_gate": True}, GATE, 2
    ),
    "pgd": Case("pgd", starts.Pgd),
    "pgd-eval": Case("pgd", starts.Pgd, {"attack_mode": "eval"}, {"train_mode": False}),
    "fgsm": Case("fgsm", starts.Fgsm),
    "fgsm-nr": Case("fgsm-nr", starts.FgsmNr),
    "fgsm-br": Case("fgsm-br", starts.FgsmBr),
    "fgsm-rs": Case("fgsm-rs", starts.FgsmRs),
    "n-fgsm": Case("n-fgsm", starts.NFgsm),
    "atta": Case("atta", stored.Atta, {"reset_every": 3}, {"period": 3}, both("reset", "flip"), 4),
    "pgi-mep": Case("pgi", stored.Mep, {"reset_every": 3}, {"period": 3}, both("reset"), 5),
    "pgi-ep": Case("pgi", stored.Ep, {"prior": "ep", "reset_every": 2}, {"period": 2}, both("reset"), 3),
    "pgi-bp": Case("pgi", stored.Bp, {"prior": "bp", "reset_every": 2}, {"period": 2}, both("reset"), 3),
    "sdi": Case("sdi", learned.Sdi, {"generator_every": 2}, {"period": 2}, both("generator step"), 2),
    "n-fgsm-ramped": Case("n-fgsm", starts.NFgsm, {"ramp_until": 0.5}, {"ramp_share": 0.5}, both("rising")),
    "grad-align-ramped": Case(
        "grad-align", penalties.GradAlign, {"ramp_until": 0.5}, {"ramp_share": 0.5}, both("rising")
    ),
    "grad-align": Case("grad-align", penalties.GradAlign),
    "grad-align-random-start": Case(
        "grad-align", penalties.GradAlign, {"init": "uniform", "step_scale": 1.25}, {"random_start": True}
    ),
    "gat": Case("gat", penalties.Gat, reaches=both("odd batch", "late"), epochs=7),
    "nuat": Case("nuat", penalties.Nuat, reaches=both("odd batch", "late"), epochs=11),
    "ckpt": Case("ckpt", starts.Ckpt, reaches={f"checkpoint {j}" for j in range(4)}, epochs=3),
    "free": Case("free", starts.Free, {"replays": 3}, {"m": 3}, epochs=2),
    "slat": Case("slat", starts.Slat),
    "elle": Case("elle", penalties.Elle),
    "elle-n-fgsm": Case("elle", penalties.Elle, N_FGSM, {"noisy": True}),
    "elle-a": Case("elle", penalties.ElleA, {"adaptive": True}, reaches=both("spike", "decay"), epochs=4),
    "aaer": Case("aaer", penalties.Aaer, reaches=both("abnormal", "excess"), epochs=4),
    "aaer-n-fgsm": Case(
        "aaer",
        penalties.Aaer,
        N_FGSM | {"loss_gap_weight": 1.5, "variation_weight": 0.15},
        {"on_n_fgsm": True, "lambda2": 1.5, "lambda3": 0.15},
        both("abnormal", "excess"),
        4,
    ),
    "aaer-capped": Case(
        "aaer", penalties.Aaer, {"variation_cap": 1e-6}, {"cap": 1e-6}, both("abnormal", "excess"), 4
    ),
    "free-reset": Case("free", starts.Free, {"replays": 3, "carry_over": False}, {"m": 3, "resets": True}),
    "grad-align-boxed": Case("grad-align", penalties.GradAlign, {"box_noise": True}, {"boxed": True}),
    "gat-twice": Case("gat", penalties.Gat, {"softmax_twice_unguided": True}, {"twice": True}),
    "nuat-ramp": Case("nuat", penalties.Nuat, {"full_weight_at": 1}, {"ramp": 1}, epochs=2),
    "pco": Case("pco", stored.Pco, reaches=both("reset"), epochs=2),
    "zero-grad": Case("zero-grad", starts.ZeroGrad),
    "rs-cs": Case("rs-cs", stored.RsCs, reaches=STEADYING, epochs=6),
    "mep-cs": Case("mep-cs", stored.MepCs, {"reset_every": 4}, {"period": 4}, STEADYING | both("reset"), 6),
    "uap": Case("uap", learned.Uap),
    "cuap": Case("cuap", learned.Cuap, reaches=both("absent slot"), epochs=2),
    "fuap": Case("fuap", learned.Fuap, reaches=both("absent slot"), epochs=2),
    "liet": Case("liet", learned.Liet, {"refresh_every": 2}, {"period": 2}, both("refresh", "plus"), 2),
    "liet-wide": Case("liet", learned.Liet, {"eps": 12 / 255}, {"eps": 12 / 255}, both("refresh", "plus"), 2),
    "mixup": Case("fgsm-br", law.Mixup, {"mix": "mixup"}),
    "cutmix": Case("fgsm-br", law.CutMix, {"mix": "cutmix"}, reaches=both("border"), epochs=2),
    "smoothing": Case("fgsm-br", starts.FgsmBr, {"smoothing": 0.3}, {"s": 0.7}),
    "ema": Case("fgsm-br", starts.FgsmBr, {"averaging": "ema"}, {"decay": 0.999, "ramps": False}),
    "se-ema": Case("fgsm-br", starts.FgsmBr, {"averaging": "se-ema", "ema_decay": 0.2}, {"decay": 0.2}),
    "auto-ema": Case(
        "fgsm-br", starts.FgsmBr, {"averaging": "auto-ema"}, {"decay": 0.999, "threshold": 0.75}, GATE, 2
    ),
    **{f"{row[0]}-min": regularized(*row, min_max=False) for row in PENALTIES},
    **{f"{row[0]}-min-max": regularized(*row, min_max=True) for row in PENALTIES},
    **MULTI_STEP,
    **{f"{name}-l2": in_l2(case) for name, case in MULTI_STEP.items()},
    "standard": Case("standard", multi_step.Standard),
    "pgd-smoothed": Case("pgd-smoothed", multi_step.PgdAt, constants={"s": 0.7}),
    "fgsm-rs-awp": Case("fgsm-rs", multi_step.FgsmRsAwp, {"weight_perturbation": 0.01}),
    "law-awp": Case("law", law.LawAwp, {"weight_perturbation": 0.01}, reaches=GATE, epochs=2),
    "cat-first-lesson": Case("cat", multi_step.Cat),
    "cat-last-lesson": Case("cat", multi_step.Cat, {"first_lesson": 7}, {"lesson": 7}, both("empty part")),
    "las-madry": strategic("las-madry", las.LasAt, *SHORT),
    "las-at-paper": strategic("las-at", las.LasAt, PAPER, las.PAPER, **DROP),
    "las-trades-paper": strategic("las-trades", las.LasTrades, PAPER, las.PAPER),
    "las-awp-paper": strategic("las-awp", las.LasAwp, PAPER, las.PAPER),
    "las-cw": strategic(
        "las-at",
        las.LasAt,
        PAPER | {"ahead_attack": "cw-3"},
        las.PAPER | {"ahead_loss": "cw", "ahead_steps": 3},
    ),
    "las-capped": strategic(
        "las-at", las.LasAt, SHORT[0] | {"strength_cap": 0.5}, SHORT[1] | {"cap": 0.5}, {"cap"}
    ),
    # Enough steps for the running mean to turn exponential.
    "las-centered": strategic(
        "las-at",
        las.LasAt,
        SHORT[0] | {"estimator": "centered", "strategy_every": 1, "strength_cap": 1.5},
        SHORT[1] | {"centered": True, "cap": 1.5},
        epochs=5,
    ),
    "las-uniform": Case("las-uniform", las.Uniform),
    "ohl": strategic("ohl", las.Ohl),
    # An accuracy on five images hides small changes in the look-ahead.
    "ohl-loss": strategic("ohl", las.Ohl, {"ahead_score": "loss"}, {"accuracies": False}),
    "advhp": strategic("advhp", las.AdvHp),
}

# Where seed 0 does not reach every branch.
SEEDS = {"aaer": 5, "aaer-capped": 5, "aaer-n-fgsm": 7, "auto-ema": 2}
