"""Training methods, and the registry of their names."""

from typing import Any

from fastcore_at.attacks import DEFAULT_EPS
from fastcore_at.errors import InputError
from fastcore_at.methods.aaer import Aaer
from fastcore_at.methods.atta import Atta
from fastcore_at.methods.attacked import Attack, Attacked
from fastcore_at.methods.awp import Awp, TradesAwp
from fastcore_at.methods.base import Method, Outcome
from fastcore_at.methods.batch import Batch, Clock, Review
from fastcore_at.methods.cat import Cat
from fastcore_at.methods.ckpt import Ckpt
from fastcore_at.methods.convergence import MepCs, RsCs
from fastcore_at.methods.early_stopped import Dart, Friendly
from fastcore_at.methods.elle import Elle
from fastcore_at.methods.free import Free
from fastcore_at.methods.grad_align import GradAlign
from fastcore_at.methods.guided import Gat, Nuat
from fastcore_at.methods.las import Las
from fastcore_at.methods.las_family import AdvHp, LasAt, LasAwp, LasMadry, LasTrades, LasUniform, Ohl
from fastcore_at.methods.law import Law, LawPaper
from fastcore_at.methods.liet import Liet
from fastcore_at.methods.multistep import Examples, MultiStep, Scored
from fastcore_at.methods.network import Network, Output
from fastcore_at.methods.pgi import Pco, Pgi
from fastcore_at.methods.random_starts import Fgsm, FgsmBr, FgsmNr, FgsmRs, NFgsm, Pgd, PgdSmoothed, ZeroGrad
from fastcore_at.methods.sdi import Sdi
from fastcore_at.methods.slat import Slat
from fastcore_at.methods.slips import check_attributes
from fastcore_at.methods.standard import Standard
from fastcore_at.methods.state import State, Task, read_images, write_images
from fastcore_at.methods.trades import Mart, Trades
from fastcore_at.methods.uap import Cuap, Fuap, Uap
from fastcore_at.options import convert_all, plain_name, unknown
from fastcore_at.plugins import import_named

__all__ = [
    "METHODS",
    "Attack",
    "Attacked",
    "Batch",
    "Clock",
    "Examples",
    "Las",
    "Method",
    "MultiStep",
    "Network",
    "Outcome",
    "Output",
    "Review",
    "Scored",
    "State",
    "Task",
    "create_method",
    "find_method",
    "method_name",
    "read_images",
    "write_images",
]

METHODS: dict[str, type[Method]] = {
    "law": Law,
    "law-paper": LawPaper,
    "pgd": Pgd,
    "fgsm": Fgsm,
    "fgsm-nr": FgsmNr,
    "fgsm-br": FgsmBr,
    "fgsm-rs": FgsmRs,
    "n-fgsm": NFgsm,
    "atta": Atta,
    "pgi": Pgi,
    "sdi": Sdi,
    "grad-align": GradAlign,
    "gat": Gat,
    "nuat": Nuat,
    "ckpt": Ckpt,
    "free": Free,
    "slat": Slat,
    "elle": Elle,
    "aaer": Aaer,
    "pco": Pco,
    "zero-grad": ZeroGrad,
    "rs-cs": RsCs,
    "mep-cs": MepCs,
    "uap": Uap,
    "cuap": Cuap,
    "fuap": Fuap,
    "liet": Liet,
    "standard": Standard,
    "trades": Trades,
    "mart": Mart,
    "awp": Awp,
    "trades-awp": TradesAwp,
    "friendly": Friendly,
    "cat": Cat,
    "dart": Dart,
    "las-at": LasAt,
    "las-trades": LasTrades,
    "las-awp": LasAwp,
    "las-madry": LasMadry,
    "ohl": Ohl,
    "advhp": AdvHp,
    "las-uniform": LasUniform,
    "pgd-smoothed": PgdSmoothed,
}


def find_method(method: str | type[Method]) -> type[Method]:
    """The class for a registered name, for `MODULE:CLASS`, or the class itself."""
    if isinstance(method, str) and ":" not in method:
        if plain_name(method) not in METHODS:
            raise unknown("method", method, METHODS)
        return METHODS[plain_name(method)]
    found = import_named(method) if isinstance(method, str) else method
    if not (isinstance(found, type) and issubclass(found, Method)):
        raise InputError(f"{method} is not a subclass of fastcore_at.methods.Method.")
    if found.__abstractmethods__:
        raise InputError(f"{method} must define loss(self, network, batch).")
    check_attributes(found)
    return found


def method_name(method: type[Method]) -> str:
    """What `find_method` finds it by."""
    names = {cls: name for name, cls in METHODS.items()}
    return names.get(method, f"{method.__module__}:{method.__qualname__}")


def create_method(method: str | type[Method], **options: Any) -> Method:
    cls = find_method(method)
    kinds = cls.option_types()
    options = convert_all(options, kinds)
    options = {key: value for key, value in cls.implied(options).items() if key in kinds} | options
    if options.get("norm") == "l2":
        options.setdefault("eps", DEFAULT_EPS["l2"])
    return cls(**options)
