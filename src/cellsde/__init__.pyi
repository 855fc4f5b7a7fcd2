from . import datasets as datasets
from . import get as get
from . import pl as pl
from . import pp as pp
from . import tl as tl
from ._evaluation.goodness_of_fit import FitWarning as FitWarning
from ._models.fbsde.settings import FBSDESettings as FBSDESettings
from ._models.jump.settings import JumpSettings as JumpSettings
from ._models.jump.settings import OUSettings as OUSettings
from .get._model import Model as Model

__version__: str
