"""Time-independent models: the jump diffusion of Gao et al., and the Ornstein–Uhlenbeck process."""
