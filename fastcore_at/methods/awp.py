"""AWP: PGD-AT and TRADES with adversarial weight perturbation, as its authors ran them."""

from fastcore_at.methods.multistep import MultiStep
from fastcore_at.methods.sources import RICE_SVHN
from fastcore_at.methods.trades import NOISE_AT_8, Trades

RICE_200 = {"epochs": 200, "milestones": (0.5, 0.75)}


class Awp(MultiStep):
    summary = "PGD-AT on weights that are pushed up the loss too"
    paper = "Wu et al., Adversarial Weight Perturbation Helps Robust Generalization, 2020"
    guesses = "Every batch is attacked in train mode, and crops are padded with zeros, not by reflection."
    recipe = RICE_200
    presets = {"svhn": {**RICE_SVHN, "perturb_from": 5 / 200}}

    attack_mode = "train"
    weight_perturbation = 0.01


class TradesAwp(Trades):
    summary = "TRADES on weights that are pushed up the loss too, after a twentieth of the run"
    paper = Awp.paper
    guesses = f"{Trades.guesses} The warm-up, 10 of 200 epochs, stretches with the run."
    recipe = RICE_200
    presets = {}

    init_scale = NOISE_AT_8
    step_scale = 0.25
    weight_perturbation = 0.005
    perturb_from = 10 / 200
