from ._differentiation import differentiation as differentiation
from ._jumps import bursts as bursts
from ._jumps import jump_system as jump_system
from ._published import cell_cycle as cell_cycle
from ._published import embryoid_bodies as embryoid_bodies
from ._published import klein as klein
from ._published import root as root
from ._ring import ring as ring
