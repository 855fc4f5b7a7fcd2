from ._group_tables import composition as composition
from ._group_tables import transitions as transitions
from ._model import model as model
from ._trends import trends as trends
