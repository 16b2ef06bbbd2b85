from probes import *  # noqa: F403
