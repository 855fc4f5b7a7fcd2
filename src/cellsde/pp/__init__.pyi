from ._dynamic_genes import dynamic_genes as dynamic_genes
from ._growth_prior import growth_prior as growth_prior
from ._time import bin_time as bin_time
from ._time import parse_time as parse_time
