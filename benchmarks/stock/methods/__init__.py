"""Each method's attack, training loss and state, at its CIFAR-10 settings."""

from benchmarks.stock.methods import learned, one_step, regularized, stored, universal
from benchmarks.stock.methods.base import StockMethod

METHODS: dict[str, type[StockMethod]] = {
    "law": regularized.Law,
    "law-paper": regularized.LawPaper,
    "pgd": one_step.Pgd,
    "fgsm": one_step.Fgsm,
    "fgsm-nr": one_step.FgsmNr,
    "fgsm-br": one_step.FgsmBr,
    "fgsm-rs": one_step.FgsmRs,
    "n-fgsm": one_step.NFgsm,
    "atta": stored.Atta,
    "pgi": stored.Pgi,
    "sdi": learned.Sdi,
    "grad-align": regularized.GradAlign,
    "gat": regularized.Gat,
    "nuat": regularized.Nuat,
    "ckpt": one_step.Ckpt,
    "free": stored.Free,
    "slat": one_step.Slat,
    "elle": regularized.Elle,
    "aaer": regularized.Aaer,
    "pco": stored.Pco,
    "zero-grad": one_step.ZeroGrad,
    "rs-cs": stored.RsCs,
    "mep-cs": stored.MepCs,
    "uap": universal.Uap,
    "cuap": universal.Cuap,
    "fuap": universal.Fuap,
    "liet": universal.Liet,
}
