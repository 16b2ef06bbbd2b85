from designs import *  # noqa: F403
