import mssa_sac

mssa_sac.choose_renderer()  # before any test imports dm_control
