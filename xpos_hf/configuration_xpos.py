from .model.configuration_xpos import *  # noqa: F403 (a path that programs and pickles name)
